lockstep_library(lockstep_invariants grants.cc invariants.cc)
target_link_libraries(lockstep_invariants PUBLIC lockstep_scheduler)

lockstep_test(simulation_tests
  SOURCES analysis_test.cc invariant_checker.cc invariants_test.cc recovery_test.cc schedules.cc
    simulated_fleet.cc
  LIBRARIES lockstep_agent lockstep_coordinator lockstep_invariants)

add_subdirectory(loops)
