#!/usr/bin/env bash
# page_test.sh PROGRAMS PAGE[#SECTION]: runs the `sh` blocks of PAGE in one Bash session, with the
# executables in the directory PROGRAMS. SECTION is the anchor of a `##` heading, and restricts the
# test to that section. Every command must succeed, unless its line ends with "# exits N", and no
# process may remain. migrate.md runs under load, from its fleet's first response to its last block.
set -euo pipefail

programs_dir=$(realpath "$1")
IFS='#' read -r page_name section <<<"${2##*/}"
page=$(realpath "$(dirname "$2")/$page_name")
readonly timeout_seconds=150
# shellcheck source=tests/e2e/manual/sandbox.sh
source "$(dirname "$0")/sandbox.sh"

# Prints a script with the page's line numbers. Each closing fence becomes a call of finish_block.
extract_script() {
  awk -v section="$section" '
    !in_block && /^## /  { anchor = tolower(substr($0, 4)); gsub(/ /, "-", anchor) }
    /^```sh$/            { in_block = section == "" || anchor == section; print ""; next }
    in_block && /^```$/  { in_block = 0; print "finish_block " ++block_count; next }
                         { print in_block ? $0 : "" }' "$page"
}

# Writes STATUS|VERSION_HEADER|BODY for each request, at most 50 a second. Each has its own
# connection, because curl would silently repeat a request that failed on a reused one.
generate_load() {
  until [[ -e $temp_dir/start_load || -e $temp_dir/stop_load ]]; do sleep 0.05; done
  until [[ -e $temp_dir/stop_load ]]; do
    { curl -s --rate 50/s --max-time 10 -H 'Connection: close' \
      -w '|%{http_code}|%header{lockstep-version};' \
      "http://127.0.0.1:$BASE_PORT/data.txt?[1-10]" || true; } |
      awk -v RS=';' -F '|' '{ gsub(/[\r\n]/, ""); print $2 "|" $3 "|" $1 }' >>"$temp_dir/responses"
  done
}

# The next three functions run in the page's session.

# shellcheck disable=SC2317
on_error() {
  local status=$1 line=$2
  [[ $(sed -n "${line}p" "$page") != *"# exits $status" ]] || return 0
  fail "$page:$line exited with $status"
}

# shellcheck disable=SC2317
wait_for_responses() {
  local expected_count=$(($(wc -l <"$temp_dir/responses") + $1))
  until (($(wc -l <"$temp_dir/responses") >= expected_count)); do sleep 0.05; done
}

# shellcheck disable=SC2317
finish_block() {
  (($1 < block_count)) || return 0
  if ((client_count > 0)); then
    if curl -fs -o /dev/null "http://127.0.0.1:$BASE_PORT/data.txt"; then
      touch "$temp_dir/start_load"
    fi
    # Exceeds the number of requests in flight, so the state after each block receives requests.
    if [[ -e $temp_dir/start_load ]]; then wait_for_responses $((client_count * 20)); fi
  fi
  (($1 == block_count - 1)) || return 0
  touch "$temp_dir/stop_load"
  until (($(wc -l <"$temp_dir/stopped_clients") == client_count)); do sleep 0.05; done
  list_test_processes | sed 's|.*|/proc/&/comm|' |
    { xargs cat 2>/dev/null || true; } >"$temp_dir/running_programs"
}

expect_output() {
  grep -q -- "$1" "$temp_dir/output" || fail "the page's commands never printed: $1"
}

count_responses() { grep -cE -- "$1" "$temp_dir/responses" || true; }

check_secure_zookeeper() {
  expect_output "this needs the operator's auth file"
  expect_output 'are protected, and no password was given'
  expect_output "does not accept the reader's password"
  expect_output '^└── site = v1$'
  expect_output '^└── site = {'
  expect_output "handshake with 127.0.0.1:$((BASE_PORT + 1)) failed: .* not valid for the host"
  expect_output "handshake with localhost:$BASE_PORT failed: .*secureClientPort"
  expect_output 'the key in zk1.key does not match the certificate'
}

check_migrate() {
  local total_count failed_count old_count new_count mixed_count
  total_count=$(wc -l <"$temp_dir/responses")
  failed_count=$((total_count - $(count_responses '^200\|')))
  old_count=$(count_responses '^200\|(site=v1)?\|old data$')
  new_count=$(count_responses '^200\|site=v2\|new data$')
  mixed_count=$((total_count - failed_count - old_count - new_count))
  echo "requests: $total_count, failed: $failed_count, old data: $old_count," \
    "new data: $new_count, mixed: $mixed_count"
  ((failed_count == 0 && mixed_count == 0)) ||
    fail "unexpected responses:"$'\n'"$(sort "$temp_dir/responses" | uniq -c)"
  (($(count_responses '^200\|\|old data$') > 0)) || fail "the load began after the adoption"
  ((old_count > 0 && new_count > 0)) || fail "the load did not see both versions"
  [[ $(tail -n 1 "$temp_dir/responses") == '200|site=v1|old data' ]] ||
    fail "the rollback did not restore the old data"
  expect_output '^HTTP/1.1 425'
  # Shows that list_test_processes can find a daemon.
  grep -qx haproxy "$temp_dir/running_programs" || fail "no HAProxy was seen while the page ran"
}

check_two_services() {
  expect_output '^versions/T2$'
  expect_output 'T3 was rolled back: b/b[12] failed'
  expect_output '^index: steady on T2'
  expect_output '^index: holding T4 at step 1 of 1'
  expect_output 'index: T4 is live'
  expect_output '^index: unpinned T2'
}

check_publish() {
  expect_output 'has T1 after .*, with 20.0 MiB from the source'
  expect_output 'has T2 after .*, with 4 B from the source'
}

check_peers() {
  expect_output 'index: fetched .* from the origin and .* from peers'
  expect_output 'has T1 after .*, with 0 B from the origin and 20.0 MiB from peers'
}

check_http_service() {
  expect_output 'site: v2 is live'
  local answered_count
  answered_count=$(awk '/^ +[0-9]+ (hello|goodbye)$/ { sum += $1 } END { print sum }' \
    "$temp_dir/output")
  ((answered_count == 150)) || fail "only $answered_count of 150 requests were answered"
}

check_queue_order() {
  expect_output 'site: T2 is live'
  expect_output '^coordinator: none is needed'
  expect_output '^  queue order; steward: web/w[1-4]$'
  expect_output '^  holds  "lockstep" on '
}

case ${2##*/} in
  install.md#secure-zookeeper) client_count=0 check_function=check_secure_zookeeper ;;
  migrate.md) client_count=2 check_function=check_migrate ;;
  peers.md) client_count=0 check_function=check_peers ;;
  publish.md) client_count=0 check_function=check_publish ;;
  tutorial.md#update-two-services-together) client_count=0 check_function=check_two_services ;;
  tutorial.md#update-an-http-service) client_count=0 check_function=check_http_service ;;
  rollouts.md#roll-out-without-a-coordinator) client_count=0 check_function=check_queue_order ;;
  *) fail "there are no checks for $2" ;;
esac

# The pages start at the top of a built repository.
mkdir -p "$temp_dir/repository/build"
ln -s "$programs_dir" "$temp_dir/repository/build/bin"
touch "$temp_dir/responses" "$temp_dir/stopped_clients"
extract_script >"$temp_dir/page.sh"
block_count=$(grep -c '^finish_block ' "$temp_dir/page.sh") || fail "$2 has no shell blocks"

{
  declare -p page temp_dir client_count block_count
  declare -f fail list_test_processes on_error wait_for_responses finish_block
  # shellcheck disable=SC2016
  echo 'unset BASH_ENV; set -Eu; trap '\''on_error $? $LINENO'\'' ERR'
} >"$temp_dir/prelude.sh"

for ((i = 0; i < client_count; i++)); do
  { generate_load; echo >>"$temp_dir/stopped_clients"; } &
done

status=0
env --chdir "$temp_dir/repository" timeout --foreground "$timeout_seconds" \
  env BASH_ENV="$temp_dir/prelude.sh" bash "$temp_dir/page.sh" \
  >"$temp_dir/output" 2>&1 </dev/null || status=$?
cat "$temp_dir/output"
((status != 124)) || fail "the page did not end within $timeout_seconds seconds"
((status == 0)) || fail "the page stopped with status $status"

remaining_pids=$(list_test_processes | paste -sd,)
[[ -z $remaining_pids ]] || fail "left running:"$'\n'"$(ps -o pid,args -p "$remaining_pids")"
[[ ! -e $WORK_DIR ]] || fail "the page did not remove WORK_DIR"
"$check_function"
