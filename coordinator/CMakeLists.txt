include(dashboard/embed.cmake)

lockstep_library(lockstep_coordinator
  acl/access_commands.cc acl/acl_updater.cc acl/protection_check.cc
  cli/apply_command.cc cli/display_commands.cc cli/operator_actions.cc cli/operator_commands.cc
  cli/pack_command.cc cli/plan_command.cc cli/rollout_command.cc cli/rollout_request.cc
  cli/rollback_target.cc cli/size_change.cc cli/source_scanner.cc
  client/blocking_client.cc client/console.cc
  dashboard/capacity_trace.cc dashboard/panels.cc dashboard/redact.cc dashboard/traffic_trace.cc
  lock/command_guard.cc lock/lock_command.cc lock/lock_rules.cc
  server/feed.cc server/hook_supervisor.cc server/monitor_server.cc server/serve_command.cc
  status/blocker.cc status/find_blockers.cc status/lock_status.cc status/progress_reporter.cc
  status/plan_report.cc status/render_json.cc status/render_metrics.cc status/render_text.cc
  status/standby_note.cc status/status.cc status/status_reader.cc status/text_page.cc
  "${CMAKE_CURRENT_BINARY_DIR}/embedded_page.cc")
target_link_libraries(lockstep_coordinator
  PUBLIC lockstep_http lockstep_controller lockstep_artifact_source
  PRIVATE lockstep_hooks Boost::headers CLI11::CLI11 nlohmann_json::nlohmann_json)

lockstep_program(lockstep main.cc)
target_link_libraries(lockstep PRIVATE lockstep_coordinator CLI11::CLI11)
