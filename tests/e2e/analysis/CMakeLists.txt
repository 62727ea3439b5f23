foreach(case
    test_a_good_version_passes_and_a_bad_one_is_rolled_back
    test_a_new_leader_continues_the_analysis
    test_a_slow_version_is_rolled_back_after_its_warm_up
    test_an_inconclusive_verdict_can_hold_the_rollout)
  lockstep_python_test(Analysis.${case} analysis_test.Analysis.${case})
endforeach()
