lockstep_library(lockstep_simulated_zk client.cc ensemble.cc scheduler.cc znode_tree.cc)
target_link_libraries(lockstep_simulated_zk PUBLIC lockstep_base)

add_executable(simulate host.cc main.cc simulated_operator.cc invariant_checker.cc request_invariants.cc
  simulated_cluster.cc scenario.cc)
target_link_libraries(simulate
  PRIVATE lockstep_agent lockstep_coordinator lockstep_invariants lockstep_simulated_zk)
set_target_properties(simulate PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

foreach(first 1 251 501 751)
  add_test(NAME Simulator.seeds_from_${first} COMMAND simulate ${first} 250)
  set_tests_properties(Simulator.seeds_from_${first} PROPERTIES TIMEOUT 600)
endforeach()

foreach(first 1 251)
  add_test(NAME Simulator.blue_green_from_${first} COMMAND simulate --blue-green ${first} 250)
  set_tests_properties(Simulator.blue_green_from_${first} PROPERTIES TIMEOUT 600)
endforeach()

add_test(NAME Simulator.hot_swaps COMMAND simulate --hot 1 250)
set_tests_properties(Simulator.hot_swaps PROPERTIES TIMEOUT 600)
