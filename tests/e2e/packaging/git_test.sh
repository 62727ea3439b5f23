#!/usr/bin/env bash
# From a git URL: clone, build and install the programs; and take the SDK by FetchContent.
set -euo pipefail
# shellcheck source=tests/e2e/packaging/common.sh
source "$(dirname "$0")/common.sh"

# A repository of the files as they are now, committed or not.
mkdir origin
cp -r "$repo_root"/{CMakeLists.txt,*.md,agent,cmake,common,coordinator,docs,packaging,sdk,tests} origin
git -C origin init -q -b main
git -C origin add .
git -C origin -c user.name=test -c user.email=test@localhost commit -qm Snapshot
url=file://$temp_dir/origin

# With the flags of the build under test, ccache has every object.
git clone -q "$url" clone
run_quietly cmake -S clone -B clone/build -G Ninja -DLOCKSTEP_TESTS=OFF -DLOCKSTEP_EXAMPLES=OFF \
  -DLOCKSTEP_WERROR="$LOCKSTEP_WERROR"
CCACHE_BASEDIR=$temp_dir/clone run_quietly cmake --build clone/build --parallel 2
run_quietly cmake --install clone/build --prefix "$temp_dir/prefix"
rm -rf clone
run_manual_page "$temp_dir/prefix" tutorial.md#update-two-services-together

configure_consumer fetching -DFROM_GIT="$url"
check_routing_only_consumer fetching
[[ $(ctest --test-dir fetching/build -N) == *'Total Tests: 0'* ]] ||
  fail "the consumer project includes Lockstep's tests"
run_quietly cmake --install fetching/build --prefix "$temp_dir/consumer-prefix"
[[ ! -e consumer-prefix ]] || fail "the consumer project installs Lockstep's files"

configure_consumer caching -DFROM_GIT="$url" -DLOCKSTEP_CACHE=ON \
  -DCOMPONENTS='cache_backends;cache_stores'
! grep -i zookeeper caching/build/CMakeCache.txt || fail "the cache looked for ZooKeeper"
