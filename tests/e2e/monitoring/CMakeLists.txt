set(promtool "${PROJECT_BINARY_DIR}/tools/prometheus/promtool")

add_test(NAME Alerts.AreWellFormed
  COMMAND "${promtool}" check rules --lint-fatal
          "${PROJECT_SOURCE_DIR}/packaging/prometheus/lockstep.rules.yml")
add_test(NAME Alerts.FireOnlyWhenExpected
  COMMAND "${promtool}" test rules "${CMAKE_CURRENT_SOURCE_DIR}/rules_test.yml")

foreach(case
    page_test.Page.test_follows_a_rollout_and_a_rollback
    page_test.Page.test_keeps_the_traffic_of_a_bad_version_until_the_next_rollout
    page_test.Page.test_opens_on_an_outage
    page_test.Page.test_reports_a_lost_connection
    page_test.Page.test_stays_usable_with_many_nodes
    ports_test.Ports.test_metrics_follow_the_fleet
    ports_test.Ports.test_bad_clients_are_rejected_and_block_nothing)
  string(REGEX REPLACE "^[a-z_]+" "Monitoring" name ${case})
  lockstep_python_test(${name} ${case})
endforeach()
