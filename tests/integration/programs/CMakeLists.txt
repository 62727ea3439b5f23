lockstep_library(lockstep_test_cluster cluster.cc operator_fixture.cc)
target_link_libraries(lockstep_test_cluster
  PUBLIC lockstep_storage lockstep_test_support GTest::gmock nlohmann_json::nlohmann_json)
target_compile_definitions(lockstep_test_cluster
  PUBLIC PROGRAMS_DIRECTORY="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
add_dependencies(lockstep_test_cluster lockstep lockstep-agent)

lockstep_test(program_tests
  SOURCES agent_test.cc commands_test.cc compatibility_test.cc failure_test.cc releases_test.cc
          rollout_test.cc routing_test.cc
  LIBRARIES lockstep_test_cluster lockstep_routing)

lockstep_test(operator_tests
  SOURCES restore_detection_test.cc canary_test.cc controls_test.cc health_test.cc history_test.cc
          limits_test.cc nodes_test.cc rollback_test.cc size_change_test.cc slots_test.cc
          url_hooks_test.cc exec_test.cc
  LIBRARIES lockstep_test_cluster lockstep_agent)

lockstep_test(queue_tests
  SOURCES queue_fixture.cc queue_races_test.cc queue_test.cc transaction_delayer.cc
  LIBRARIES lockstep_test_cluster)
