lockstep_test(unit_tests
  SOURCES agent_test.cc canary_steps_test.cc disk_store_test.cc delivery_test.cc format_evolution_test.cc
    formats_test.cc history_test.cc large_writes_test.cc reconcile_test.cc lock_budget_test.cc
    text_page_test.cc planner_test.cc scale_test.cc lease_calculator_test.cc proxy_plan_test.cc spec_test.cc
    time_windows_test.cc work_queue_test.cc coroutine_test.cc analysis_test.cc size_change_test.cc
    traffic_split_test.cc gate_counts_test.cc service_process_test.cc blue_green_test.cc
    aws_profile_test.cc s3_client_test.cc
  LIBRARIES lockstep_agent lockstep_coordinator lockstep_artifact lockstep_simulated_zk
    nlohmann_json::nlohmann_json simdjson::simdjson)

lockstep_test(monitoring_tests SOURCES monitoring_test.cc blue_green_status_test.cc
  LIBRARIES lockstep_coordinator nlohmann_json::nlohmann_json)

lockstep_test(peer_tests SOURCES peer_plans_test.cc upstream_selector_test.cc LIBRARIES lockstep_agent)

add_subdirectory(sdk)
