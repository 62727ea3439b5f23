# shellcheck shell=bash
# Sourced by the tests of the manual: creates a temporary directory, reserves free ports, and at
# exit kills every process that the test started.

temp_dir=$(realpath "$(mktemp -d)")
readonly port_count=60
cd /

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Prints the ids of the processes that the test started. HAProxy leaves the process tree, so they
# are identified by a working directory under $temp_dir, which no other process has.
list_test_processes() {
  find /proc/[0-9]*/cwd -maxdepth 0 -lname "$temp_dir/*" -printf '%h\n' 2>/dev/null |
    cut -d/ -f3 || true
}

clean_up() {
  local status=$? pids
  cd / # Otherwise list_test_processes would include this shell.
  while mapfile -t pids < <(list_test_processes) && ((${#pids[@]})); do
    kill -KILL "${pids[@]}" 2>/dev/null || true
  done
  touch "$temp_dir/stop_load"
  wait
  ((status == 0)) || tail -n 20 "$WORK_DIR"/*.log "$WORK_DIR"/nginx/*/error.log 2>/dev/null || true
  rm -rf "$temp_dir"
}

# Sets BASE_PORT to the first of port_count free ports, below the ranges that the kernel and the
# other tests use. A page binds its ports one by one, so a lock reserves the range until exit.
reserve_ports() {
  local base port socket_table lock_fd
  while :; do
    base=$((10000 + SRANDOM % (10000 / port_count) * port_count))
    socket_table=$(cat /proc/net/tcp /proc/net/tcp6 2>/dev/null || true)
    for ((port = base; port < base + port_count; port++)); do
      [[ $socket_table != *"$(printf ':%04X ' "$port")"* ]] || continue 2
    done
    mkdir -p "/tmp/lockstep-test-ports-$base"
    exec {lock_fd}<"/tmp/lockstep-test-ports-$base"
    flock --nonblock "$lock_fd" || continue
    BASE_PORT=$base
    return
  done
}

reserve_ports
export BASE_PORT WORK_DIR=$temp_dir/work TMPDIR=$temp_dir/tmp no_proxy=127.0.0.1
trap clean_up EXIT
trap 'exit 1' INT TERM
mkdir "$TMPDIR"
