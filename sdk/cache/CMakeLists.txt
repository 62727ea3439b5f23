find_package(PkgConfig REQUIRED)

lockstep_sdk_library(lockstep_cache
  cache.cc cached_store.cc job_queue.cc mutex.cc versioned_cache.cc
  core/backoff.cc core/entry_client.cc core/entry.cc core/read_through.cc)
target_link_libraries(lockstep_cache PUBLIC lockstep_routing)

lockstep_sdk_library(lockstep_cache_net net/socket.cc net/url.cc)
target_link_libraries(lockstep_cache_net PUBLIC lockstep_cache PRIVATE CURL::libcurl)

lockstep_sdk_library(lockstep_cache_backends open_backend.cc)
lockstep_sdk_library(lockstep_cache_stores open_store.cc)
foreach(group backends stores)
  target_link_libraries(lockstep_cache_${group} PUBLIC lockstep_cache)
endforeach()

# Makes Lockstep::cache_NAME and adds it to a group. LOCKSTEP_CACHE_<NAME> is ON to require it, OFF
# to leave it out, or AUTO to build it if pkg-config finds its MODULE.
function(add_cache_component name group)
  cmake_parse_arguments(ARG "" "MODULE" "SOURCES;LIBRARIES" ${ARGN})
  string(TOUPPER "LOCKSTEP_CACHE_${name}" option_name)
  set(${option_name} AUTO CACHE STRING "Build the cache's ${name} component: ON, OFF or AUTO")
  if(NOT ${option_name})
    return()
  endif()
  if(ARG_MODULE)
    pkg_check_modules(CACHE_${name} QUIET IMPORTED_TARGET ${ARG_MODULE})
    if(NOT CACHE_${name}_FOUND)
      if(NOT "${${option_name}}" STREQUAL "AUTO")
        message(FATAL_ERROR "${option_name} is on, but pkg-config does not find ${ARG_MODULE}")
      endif()
      message(STATUS "Leaving out the cache's ${name} component, which needs ${ARG_MODULE}")
      return()
    endif()
    list(APPEND ARG_LIBRARIES PkgConfig::CACHE_${name})
  endif()
  lockstep_sdk_library(lockstep_cache_${name} ${ARG_SOURCES})
  target_link_libraries(lockstep_cache_${name} PUBLIC lockstep_cache PRIVATE ${ARG_LIBRARIES})
  target_link_libraries(lockstep_cache_${group} PRIVATE lockstep_cache_${name})
  target_compile_definitions(lockstep_cache_${group} PRIVATE ${option_name})
endfunction()

add_cache_component(redis backends MODULE hiredis
  SOURCES redis/connection.cc redis/redis.cc redis/slots.cc redis/topology.cc
  LIBRARIES lockstep_cache_net lockstep_sha256 $<BUILD_INTERFACE:Boost::headers>)
add_cache_component(memcached backends
  SOURCES memcached/connection.cc memcached/memcached.cc
  LIBRARIES lockstep_cache_net lockstep_sha256)
add_cache_component(mysql stores MODULE libmariadb
  SOURCES mysql/connection.cc mysql/mysql.cc mysql/table.cc LIBRARIES lockstep_cache_net)
add_cache_component(mongodb stores MODULE libmongoc-1.0 SOURCES mongodb/client.cc mongodb/mongodb.cc)
