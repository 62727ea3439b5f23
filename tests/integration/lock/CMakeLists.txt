lockstep_test(lock_command_test
  SOURCES budget_test.cc command_test.cc failover_test.cc fixture.cc kazoo_test.cc loss_test.cc
  LIBRARIES lockstep_test_cluster)
target_compile_definitions(lock_command_test PRIVATE SCRIPT_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}")

lockstep_python_test(Lock.IsolatedFollower follower_test)
