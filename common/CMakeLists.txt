lockstep_sdk_library(lockstep_base base/files.cc base/identity.cc base/text.cc base/units.cc)
target_link_libraries(lockstep_base PUBLIC fmt::fmt)

# All that a service links besides the SDK itself.
lockstep_sdk_library(lockstep_view
  base/stored_format.cc routing/names.cc routing/version_header.cc routing/routing_config.cc
  routing/request_report.cc)
target_link_libraries(lockstep_view
  PUBLIC lockstep_base PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> simdjson::simdjson)

if(LOCKSTEP_CACHE OR LOCKSTEP_PROGRAMS)
  lockstep_sdk_library(lockstep_sha256 artifact/sha256.cc)
  target_link_libraries(lockstep_sha256
    PUBLIC lockstep_base PRIVATE $<BUILD_INTERFACE:Boost::headers> OpenSSL::Crypto)
endif()

if(NOT LOCKSTEP_PROGRAMS)
  return()
endif()

lockstep_library(lockstep_model
  base/user_json.cc
  model/canary_steps.cc model/capabilities.cc model/dataset.cc model/fetch_progress.cc
  model/history.cc model/node_record.cc model/record_checks.cc model/record_formats.cc
  model/restore_detection.cc model/rollouts.cc model/route_codec.cc model/routes.cc model/spec.cc
  model/time_windows.cc)
target_link_libraries(lockstep_model
  PUBLIC lockstep_view
  PRIVATE Boost::headers nlohmann_json::nlohmann_json simdjson::simdjson "${CCTZ_LIBRARY}")

lockstep_library(lockstep_scheduler
  scheduler/fleet_counts.cc scheduler/forecast.cc scheduler/planner.cc scheduler/queue_order.cc
  scheduler/stop_conditions.cc scheduler/traffic_split.cc scheduler/transfer_forest.cc)
target_link_libraries(lockstep_scheduler PUBLIC lockstep_model)

lockstep_library(lockstep_artifact
  artifact/archive.cc artifact/file_tree.cc
  artifact/manifest.cc artifact/manifest_file.cc artifact/parallel_work.cc artifact/piece_io.cc)
target_link_libraries(lockstep_artifact
  PUBLIC lockstep_sha256 Threads::Threads
  PRIVATE Boost::headers LibArchive::LibArchive ZLIB::ZLIB "${XXHASH_LIBRARY}")

lockstep_library(lockstep_artifact_source
  artifact/aws_profile.cc artifact/credential_process.cc artifact/credential_provider.cc
  artifact/location.cc artifact/s3_client.cc artifact/s3_settings.cc artifact/source_access.cc
  artifact/source_reader.cc)
target_link_libraries(lockstep_artifact_source
  PUBLIC lockstep_artifact
  PRIVATE lockstep_runtime Boost::headers CURL::libcurl nlohmann_json::nlohmann_json "${CCTZ_LIBRARY}")

lockstep_library(lockstep_runtime
  runtime/asio_loop.cc runtime/log.cc runtime/process.cc runtime/program.cc runtime/resolve.cc)
target_link_libraries(lockstep_runtime
  PUBLIC lockstep_base Threads::Threads
  PRIVATE Boost::headers nlohmann_json::nlohmann_json spdlog::spdlog "${SYSTEMD_LIBRARY}")

lockstep_library(lockstep_http
  http/metrics.cc http/server.cc)
target_compile_definitions(lockstep_http PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(lockstep_http
  PUBLIC lockstep_runtime lockstep_view prometheus-cpp::core PRIVATE Boost::headers)

lockstep_library(lockstep_hooks
  runtime/hook_runner.cc runtime/system_hook_runner.cc)
target_link_libraries(lockstep_hooks PUBLIC lockstep_runtime PRIVATE Boost::headers CURL::libcurl)

lockstep_library(lockstep_tls
  tls/client_context.cc tls/pem_files.cc)
target_link_libraries(lockstep_tls PUBLIC lockstep_runtime PRIVATE OpenSSL::SSL)

lockstep_library(lockstep_zookeeper
  zookeeper/connect_hook.cc zookeeper/connection.cc zookeeper/lock.cc zookeeper/lock_queue.cc
  zookeeper/mirror.cc zookeeper/private_server.cc zookeeper/sequential_lock.cc
  zookeeper/server_selector.cc zookeeper/session.cc zookeeper/tls_connector.cc)
target_link_libraries(lockstep_zookeeper
  PUBLIC lockstep_runtime lockstep_tls lockstep_view
  PRIVATE Boost::headers OpenSSL::SSL "${ZOOKEEPER_MT_LIBRARY}")

lockstep_library(lockstep_storage
  storage/fleet_mirror.cc storage/lock_budget.cc storage/protect_command.cc storage/schema.cc
  storage/session_observers.cc storage/zookeeper_options.cc)
target_link_libraries(lockstep_storage
  PUBLIC lockstep_model lockstep_zookeeper PRIVATE Boost::headers OpenSSL::Crypto)

lockstep_library(lockstep_controller
  controller/absences.cc controller/allowed_versions.cc controller/analysis.cc
  controller/analysis_monitor.cc controller/canary.cc controller/changes.cc
  controller/condition_timers.cc controller/failures.cc controller/fetch_limiter.cc
  controller/leader.cc controller/lifecycle.cc controller/reconcile.cc controller/slots.cc
  controller/snapshot_reduction.cc controller/standbys.cc controller/traffic_comparison.cc
  controller/peer_plans.cc controller/withdrawal.cc)
target_link_libraries(lockstep_controller PUBLIC lockstep_scheduler lockstep_storage)
