# shellcheck shell=bash
# Sourced after setup.sh: what the cache library's tests and benchmark need. The demo needs none.

cache_library_packages=(libhiredis-dev libmariadb-dev libmongoc-dev libmemcached-dev)
cache_server_packages=(redis-server memcached python3-redis)

# Needs conda.sh too.
install_cache_servers() {
  install_packages "${cache_library_packages[@]}" "${cache_server_packages[@]}" \
    mariadb-server-core mariadb-client-core python3-pymysql python3-pymongo
  if command -v mongod >/dev/null || install_from_conda mongodb 'mongodb=8'; then
    return
  elif [[ -n ${LOCKSTEP_REQUIRE_MONGODB-} ]]; then
    echo "MongoDB is required, but there is no mongod and micromamba cannot install one." >&2
    return 1
  fi
  echo "SKIPPING the MongoDB tests: there is no mongod, and micromamba cannot install one."
}
