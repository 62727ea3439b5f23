foreach(case
    bad_answers_test.BadAnswers.test_are_rolled_back_at_a_tenth_of_the_traffic
    memory_test.MemoryLimit.test_a_full_floor_blocks_the_rollout_until_a_copy_fits
    memory_test.MemoryLimit.test_the_node_drains_instead
    retention_test.Retention.test_a_pinned_client_and_a_stream_finish_before_the_unload
    retention_test.Retention.test_a_rollback_starts_no_process
    rollout_test.Rollout.test_a_draining_swap_restarts_the_process
    rollout_test.Rollout.test_a_joiner_loads_only_the_stable_version
    rollout_test.Rollout.test_a_mixed_dataset_rolls
    rollout_test.Rollout.test_a_version_that_fails_to_start_takes_no_request
    rollout_test.Rollout.test_one_node_layers_keep_full_capacity
    rollout_test.Rollout.test_one_process_holds_both_versions
    rollout_test.Rollout.test_queue_order_keeps_full_capacity
    rollout_test.Rollout.test_shards_keep_full_capacity
    rollout_test.Rollout.test_steps_limit_the_traffic
    two_datasets_test.TwoDatasets.test_a_bad_first_version_of_one_dataset_does_not_affect_the_other
    two_datasets_test.TwoDatasets.test_a_joiner_starts_with_both_datasets
    two_datasets_test.TwoDatasets.test_a_node_has_at_most_two_processes)
  string(REGEX REPLACE "^[a-z_]+_test" BlueGreen name ${case})
  lockstep_python_test(${name} ${case})
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "\nOK \\(skipped")
endforeach()
