# shellcheck shell=bash
# Sourced by the packaging tests. They run in a temporary directory outside the checkout.

script_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
repo_root=$(realpath "$script_directory/../../..")
temp_dir=$(realpath "$(mktemp -d)")
trap 'cd /; rm -rf "$temp_dir"' EXIT
chmod 755 "$temp_dir"
cd "$temp_dir" || exit
umask 022

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Shows the command's output only if it fails.
run_quietly() {
  "$@" >"$temp_dir/output.log" 2>&1 || fail "$*"$'\n'"$(<"$temp_dir/output.log")"
}

# run_manual_page PREFIX PAGE: the installed programs run the installed page, as an ordinary user.
run_manual_page() {
  local setpriv_command=()
  ((EUID != 0)) || setpriv_command=(setpriv --reuid nobody --regid nogroup --clear-groups)
  cp -r --no-preserve=mode "$repo_root/tests/e2e/manual" "$temp_dir"
  run_quietly "${setpriv_command[@]}" env -i PATH=/usr/bin:/bin \
    bash "$temp_dir/manual/page_test.sh" "$1/bin" "$1/share/doc/lockstep/docs/$2"
}

# configure_consumer DIRECTORY CMAKE_OPTION...
configure_consumer() {
  cp -r "$script_directory/consumer" "$1"
  run_quietly cmake -S "$1" -B "$1/build" -G Ninja -DCMAKE_CXX_COMPILER_LAUNCHER=ccache "${@:2}"
}

# Checks that the consumer in directory $1 routes, and finds and links no other dependency.
check_routing_only_consumer() {
  CCACHE_BASEDIR=$temp_dir run_quietly cmake --build "$1/build" --parallel 2
  local forbidden_dependencies='zookeeper|hiredis|maria|mongo|curl|ssl|boost'
  forbidden_dependencies+='|libarchive|spdlog|systemd|gtest|cli11'
  ! grep -iE "$forbidden_dependencies" "$1/build/CMakeCache.txt" ||
    fail "the routing SDK searched for the dependencies above"
  ! ldd "$1/build/libservice.so" | grep -iE "$forbidden_dependencies" ||
    fail "the routing SDK linked the libraries above"

  mkdir -p node
  # shellcheck disable=SC2016
  sed -n '/^```json$/,/^```$/{/^```/!p}' "$repo_root/docs/connect.md" >node/routes.json
  [[ $("$1/build/consumer" node index=T2) == admitted ]] || fail "the gate refused its version"
  [[ $("$1/build/consumer" node index=T9) == refused ]] || fail "the gate admitted another version"
}
