add_library(crash_injector MODULE crash_injector.cc)
# It is also loaded into the ordinary programs that start the agent.
target_compile_options(crash_injector PRIVATE -fno-sanitize=all)
target_link_options(crash_injector PRIVATE -fno-sanitize=all)

find_package(PkgConfig REQUIRED)
pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib)

lockstep_test(data_tests
  SOURCES bad_input_test.cc fixture.cc fleet_test.cc origin.cc s3_profile_test.cc sources_test.cc
    transfer_test.cc
  LIBRARIES lockstep_test_cluster lockstep_agent lockstep_coordinator PkgConfig::HTTPLIB)
target_compile_definitions(data_tests
  PRIVATE CRASH_INJECTOR="$<TARGET_FILE:crash_injector>"
          RCLONE_PATH="${PROJECT_BINARY_DIR}/tools/s3/bin/rclone")
add_dependencies(data_tests crash_injector)
