lockstep_sdk_library(lockstep_routing
  routing/agent_link.cc routing/gate.cc routing/request_counters.cc routing/route_table.cc
  routing/router.cc)
target_link_libraries(lockstep_routing PUBLIC lockstep_view Threads::Threads)

if(LOCKSTEP_CACHE)
  add_subdirectory(cache)
endif()

if(LOCKSTEP_EXAMPLES)
  add_subdirectory(examples)
endif()
