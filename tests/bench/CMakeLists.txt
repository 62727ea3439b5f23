find_package(benchmark REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

add_executable(routing_bench routing_bench.cc)
target_link_libraries(routing_bench PRIVATE lockstep_routing benchmark::benchmark_main)

add_executable(lock_bench lock_bench.cc)
target_link_libraries(lock_bench PRIVATE lockstep_zookeeper)

add_executable(in_process_agents in_process_agents/stub_platform.cc in_process_agents/main.cc)
target_link_libraries(in_process_agents PRIVATE lockstep_agent)
add_executable(ideal_schedule in_process_agents/ideal_schedule.cc)
target_link_libraries(ideal_schedule PRIVATE lockstep_controller)

find_package(PkgConfig REQUIRED)
pkg_check_modules(BARE_CLIENTS QUIET IMPORTED_TARGET hiredis libmemcached)
if(BARE_CLIENTS_FOUND)
  add_executable(cache_bench cache_bench.cc)
  target_link_libraries(cache_bench PRIVATE
    Lockstep::cache_backends lockstep_cache_net lockstep_runtime PkgConfig::BARE_CLIENTS)
endif()
