if(NOT LOCKSTEP_EXAMPLES)
  return()
endif()

find_package(PkgConfig REQUIRED)
pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib)

lockstep_test(demo_test SOURCES demo_test.cc LIBRARIES lockstep_runtime PkgConfig::HTTPLIB)
target_compile_definitions(demo_test PRIVATE
  DEMO_SCRIPT="${PROJECT_SOURCE_DIR}/scripts/demo" PROGRAMS_DIRECTORY="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
add_dependencies(demo_test lockstep lockstep-agent search-example)
