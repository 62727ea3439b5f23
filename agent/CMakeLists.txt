lockstep_library(lockstep_agent
  agent.cc config.cc disk_store.cc gateway_agent.cc node_agent.cc run.cc
  fetch/delta_planner.cc fetch/staging.cc fetch/staging_directory.cc fetch/verification.cc
  haproxy/abandoned_requests.cc haproxy/access_log.cc haproxy/access_log_format.cc
  haproxy/gate_counts.cc haproxy/haproxy.cc haproxy/haproxy_config.cc haproxy/hook_filter.cc
  haproxy/gate_instances.cc haproxy/host_cache.cc haproxy/proxy_plan.cc haproxy/sidecar.cc
  membership/ack_collector.cc membership/admission.cc membership/registration.cc
  membership/route_subscriber.cc membership/service_lock.cc
  network/udp.cc
  peers/disk_peer_exchange.cc peers/part_catalog.cc peers/peer_client.cc peers/peer_fetch.cc
  peers/peer_query.cc peers/peer_server.cc peers/shared_directory.cc peers/shared_part.cc
  peers/upstream_reader.cc peers/upstream_selector.cc
  process/built_in_hook_runner.cc process/memory.cc process/ports.cc process/process_table.cc
  process/service_runtime.cc process/supervisor.cc process/supervisor_handle.cc
  routing/compose.cc routing/report_receiver.cc routing/routes_file.cc
  statistics/request_monitor.cc statistics/statistics_reporter.cc
  store/data_directory.cc store/fleet_membership.cc store/formats.cc store/version_directory.cc
  swap/health_monitor.cc swap/node_hooks.cc swap/retention.cc swap/stager.cc
  swap/standby_decisions.cc swap/swap_decisions.cc swap/swapper.cc swap/swapper_data.cc
  swap/swapper_standby.cc)
target_link_libraries(lockstep_agent
  PUBLIC lockstep_hooks lockstep_http lockstep_controller lockstep_artifact_source
  PRIVATE Boost::headers CURL::libcurl OpenSSL::Crypto nlohmann_json::nlohmann_json simdjson::simdjson)

lockstep_program(lockstep-agent main.cc)
target_link_libraries(lockstep-agent PRIVATE lockstep_agent CLI11::CLI11)
