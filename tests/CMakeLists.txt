find_package(GTest REQUIRED)
include(GoogleTest)

# lockstep_test(NAME SOURCES ... LIBRARIES ...): one program, each of whose cases ctest runs alone.
function(lockstep_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} lockstep_test_support GTest::gmock_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
  # Optimising the assertions takes longer than running them.
  if(NOT name STREQUAL simulation_tests)
    target_compile_options(${name} PRIVATE -O0)
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 180)
endfunction()

# Debian's own Python, since another on the PATH would not see its python3-* packages.
set(LOCKSTEP_PYTHON /usr/bin/python3 CACHE FILEPATH "The Python that runs the tests")

# lockstep_python_test(NAME CASE): CASE is a module in the current directory, a class or a method.
function(lockstep_python_test name case)
  add_test(NAME ${name} COMMAND "${LOCKSTEP_PYTHON}" -B -m unittest --verbose ${case}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  # Longer than the harness's own timeouts: a case that ctest kills cannot stop its processes.
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT
    "PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/support/python;LOCKSTEP_BUILD_DIR=${PROJECT_BINARY_DIR}")
endfunction()

add_subdirectory(support)
add_subdirectory(unit)
add_subdirectory(simulation)
add_subdirectory(fuzz)
add_subdirectory(integration)
add_subdirectory(e2e)
add_subdirectory(chaos)
add_subdirectory(bench)
