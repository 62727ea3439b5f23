# Runs the shell blocks of docs/<target>, where target is PAGE or PAGE#SECTION.
function(add_manual_test name target)
  add_test(NAME Manual.${name}
    COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/page_test.sh" "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}"
            "${PROJECT_SOURCE_DIR}/docs/${target}")
  set_tests_properties(Manual.${name} PROPERTIES TIMEOUT 180)
endfunction()

add_manual_test(http-service "tutorial.md#update-an-http-service")
add_manual_test(two-services "tutorial.md#update-two-services-together")
add_manual_test(secure-zookeeper "install.md#secure-zookeeper")
add_manual_test(publish "publish.md")
add_manual_test(peers "peers.md")
add_manual_test(queue-order "rollouts.md#roll-out-without-a-coordinator")
add_manual_test(migrate "migrate.md")

add_test(NAME Manual.runbook
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/runbook_test.sh" "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}"
          "${PROJECT_SOURCE_DIR}/docs/runbook.md")
set_tests_properties(Manual.runbook PROPERTIES TIMEOUT 180)
