find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib)

add_executable(search-example
  search/client.cc search/corpus.cc search/index.cc search/load.cc search/main.cc search/node.cc
  search/postings.cc search/terms.cc)
target_link_libraries(search-example PRIVATE
  Lockstep::routing Lockstep::cache_backends CLI11::CLI11 PkgConfig::HTTPLIB)

add_executable(cache-tool cache_tool/main.cc)
target_link_libraries(cache-tool PRIVATE
  Lockstep::cache_backends Lockstep::cache_stores lockstep_runtime CLI11::CLI11)
