foreach(case
    DelayedCaller.test_is_waited_for
    DelayedCaller.test_loses_requests_but_mixes_none_if_not_waited_for
    Grpc.test_status_codes_are_preserved
    Grpc.test_three_layers_roll
    Http.test_bypassing_the_sidecars_mixes_versions
    Http.test_three_layers_roll
    Shards.test_every_shard_stays_reachable)
  lockstep_python_test(Unmodified.${case} rolling_test.${case})
endforeach()
foreach(protocol Grpc Http)
  lockstep_python_test(LateWork.${protocol} late_work_test.${protocol})
endforeach()
