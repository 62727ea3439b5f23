#!/usr/bin/env bash
# runbook_test.sh PROGRAMS PAGE: reproduces each symptom in the runbook's tables on a real fleet,
# and runs that row's command. A row's code spans under "Symptom" must appear in `status` first.
# Those under "What to expect" must appear in the command's output or in `status` afterwards.
# shellcheck disable=SC2016
set -euo pipefail

PATH=$(realpath "$1"):$PATH
page=$(realpath "$2")
readonly timeout_seconds=40
# shellcheck source=tests/e2e/manual/sandbox.sh
source "$(dirname "$0")/sandbox.sh"
export LOCKSTEP_ZK=127.0.0.1:$BASE_PORT

wait_until() {
  local deadline=$((SECONDS + timeout_seconds))
  until "$@"; do
    ((SECONDS < deadline)) || fail "timed out waiting for: $*"$'\n'"$(lockstep status 2>&1)"
    sleep 0.05
  done
}

status_contains() { [[ $(lockstep status index) == *"$1"* ]]; }
status_line_count_is() { [[ $(lockstep status index | grep -cE -- "$2") == "$1" ]]; }
output_or_status_contains() { grep -qF -- "$1" command.log || status_contains "$1"; }
has_exited() { ! kill -0 "$1" 2>/dev/null; }
wait_for_steady() { wait_until status_contains "index: steady on $1"; }

# expect_exit_code CODE COMMAND...
expect_exit_code() {
  local status=0
  "${@:2}" || status=$?
  ((status == $1)) || fail "exit code $status, not $1: ${*:2}"
}

# Parsing and running the rows of the page.

extract_code_spans() { grep -o '`[^`]*`' | tr -d '`' || true; }

# start_row SYMPTOM: starts the command of the row whose symptom starts with SYMPTOM.
start_row() {
  local row symptom command arguments text
  row=$(grep -F -- "| $1" "$page") || fail "the page has no row for: $1"
  IFS='|' read -r _ symptom command expectation <<<"$row"
  while read -r text; do
    wait_until status_contains "$text"
  done < <(extract_code_spans <<<"$symptom")
  read -ra arguments < <(extract_code_spans <<<"$command")
  echo "==$symptom: ${arguments[*]}"
  echo "${arguments[*]}" >>"$temp_dir/executed_commands"
  : >command.log
  "${arguments[@]}" >>command.log 2>&1 &
  command_pid=$!
}

check_expectation() {
  local text
  while read -r text; do
    wait_until output_or_status_contains "$text"
  done < <(extract_code_spans <<<"$expectation")
}

# finish_row [EXIT_CODE]
finish_row() {
  wait_until has_exited "$command_pid"
  expect_exit_code "${1:-0}" wait "$command_pid"
  check_expectation
}

# run_row SYMPTOM [EXIT_CODE]
run_row() {
  start_row "$1"
  finish_row "${2:-0}"
}

check_all_rows_ran() {
  diff <(extract_code_spans <"$page" | grep '^lockstep' | sort) \
    <(sort "$temp_dir/executed_commands") ||
    fail "the commands marked < are on the page, but no scenario runs them"
}

# The fleet: a calls b, with four nodes each. Files in the work directory control the hooks.

declare -A agent_pids=()

# write_spec [EXTRA_JSON_MEMBERS]
write_spec() {
  echo '{"dataset": "index", "services": {"a": {"calls": ["b"]}, "b": {}},' \
    "${1:+$1,}" '"absent_grace": "1s"}' >index.json
}

apply_spec() {
  write_spec "$@"
  lockstep apply index.json
}

start_coordinator() {
  lockstep serve --check '! test -e check-fails' >serve.log 2>&1 &
  coordinator_pid=$!
}

start_agent() {
  lockstep-agent --dataset index --service "${1%?}" --node "$1" --data-dir "$1" \
    --reload 'sh reload.sh' >>"$1.log" 2>&1 &
  agent_pids[$1]=$!
}

stop_processes() {
  kill "$@"
  wait "$@"
}

start_fleet() {
  local node version
  mkdir "$WORK_DIR" && cd "$WORK_DIR"
  cat >reload.sh <<'END'
while [ -e block-reload ]; do sleep 0.05; done
if [ -e "unhealthy-$LOCKSTEP_NODE" ]; then echo "out of memory"; exit 1; fi
! grep corrupt "$LOCKSTEP_DATA_PATH/data"
END
  for version in T1 T2 T3 T9 corrupt; do
    mkdir -p "builds/$version/"{a,b}
    echo "$version" | tee "builds/$version/a/data" >"builds/$version/b/data"
  done
  echo corrupt >builds/corrupt/b/data

  # Provides ZooKeeper. This coordinator uses a separate chroot, so it never sees the fleet.
  lockstep serve --dev --zk "$LOCKSTEP_ZK/unused" >zookeeper.log 2>&1 &
  zookeeper_pid=$!
  wait_until grep -qs leading zookeeper.log
  start_coordinator
  apply_spec
  for node in a{1..4} b{1..4}; do start_agent "$node"; done
  wait_until status_line_count_is 8 'closed with no data'
  roll_out T1
}

# roll_out VERSION [OPTION...]
roll_out() {
  timeout "$timeout_seconds" lockstep rollout index --version "$1" --from "builds/$1" "${@:2}" \
    >>rollouts.log 2>&1
}

# Starts a rollout, and blocks one reload hook of each service until `block-reload` is removed.
start_blocked_rollout() {
  touch block-reload
  "$@" --detach
  wait_until status_line_count_is 2 '^    [ab][1-4]  swapping'
}

# The scenarios. Each starts and ends with the fleet steady on T1.

test_automatic_rollback() {
  expect_exit_code 1 roll_out corrupt
  run_row 'Status says `was rolled back`'
  wait_for_steady T1
}

test_pause_and_supersede() {
  start_blocked_rollout roll_out T2
  run_row 'You suspect the rollout'
  rm block-reload
  wait_until status_line_count_is 2 '^    [ab][1-4]  serving T2'
  run_row 'You were paged'
  run_row '`held (paused)`'
  wait_for_steady T2

  start_blocked_rollout roll_out T3
  start_row 'A fix must replace'
  wait_until status_contains 'rolling out T9'
  rm block-reload
  finish_row
  roll_out T1
}

test_manual_rollbacks() {
  roll_out T2
  run_row 'Answers are wrong'
  wait_for_steady T1
  expect_exit_code 2 roll_out T2
  run_row 'The data is fixed'

  roll_out T2
  roll_out T3
  run_row 'The last good version is bad too'
  lockstep resume index

  roll_out T2
  start_blocked_rollout lockstep rollback index
  start_row 'It is `rolling back` too slowly'
  wait_until status_line_count_is 4 '^    [ab][1-4]  swapping'
  rm block-reload
  finish_row
  lockstep resume index
}

test_canary_holds() {
  apply_spec '"on_failure": "pause",
    "steps": [{"to": 1, "hold": "manual"}, {"to": 2, "hold": "1h"}]'
  touch check-fails
  roll_out T2 --detach
  wait_until status_contains 'held (check)'
  rm check-fails
  run_row '`held (check)`'
  run_row '`held (steps)`'
  wait_until status_contains 'holding T2 at step 2'
  run_row '`waiting (steps)`'
  wait_for_steady T2
  apply_spec
  roll_out T1
}

test_failed_node() {
  apply_spec '"on_failure": "pause"'
  touch unhealthy-b1
  expect_exit_code 1 roll_out T2
  rm unhealthy-b1
  run_row '`held (failure)`'
  wait_for_steady T2
  roll_out T1
}

# With b1 gone, one more swap would leave half of b.
test_lost_node() {
  apply_spec '"min_capacity": "60%"'
  start_blocked_rollout roll_out T2
  lockstep pause index
  rm block-reload
  wait_until status_line_count_is 8 '^    [ab][1-4]  serving'
  stop_processes "${agent_pids[b1]}"
  wait_until status_contains lost
  lockstep resume index
  run_row '`held (min_capacity)`'
  wait_for_steady T2
  start_agent b1
  wait_until status_line_count_is 8 '^    [ab][1-4]  serving T2'
  roll_out T1
}

test_closed_window() {
  apply_spec "\"windows\": [\"$(LC_ALL=C date -u -d '3 days' +%a) 00:00-24:00 UTC\"]"
  roll_out T2 --detach
  write_spec
  run_row '`held (windows)`'
  wait_for_steady T2
  roll_out T1
}

test_node_drain() {
  run_row 'It must leave service'
  roll_out T2
  run_row 'It is repaired, but still `drained`'
  wait_for_steady T2

  apply_spec '"min_capacity": "80%"'
  expect_exit_code 2 lockstep node drain b/b1
  run_row 'The drain is refused'
  wait_until status_contains 'capacity 75%, floor 80%'
  lockstep node resume b/b1
  apply_spec
  roll_out T1
}

test_no_coordinator() {
  stop_processes "$coordinator_pid"
  roll_out T2 --detach
  start_row '`held (no_coordinator)`'
  coordinator_pid=$command_pid
  check_expectation
  wait_for_steady T2
  roll_out T1
}

test_no_zookeeper() {
  stop_processes "${agent_pids[@]}" "$coordinator_pid"
  stop_processes "$zookeeper_pid"
  run_row 'Commands exit 3' 3
}

start_fleet
test_automatic_rollback
test_pause_and_supersede
test_manual_rollbacks
test_canary_holds
test_failed_node
test_lost_node
test_closed_window
test_node_drain
test_no_coordinator
test_no_zookeeper
check_all_rows_ran
