#!/usr/bin/env bash
# Run by clean_root_test.sh. The programs have their own libstdc++, and Debian's C++ libraries use
# the system's. This exercises each library that the manual's pages do not: cctz and prometheus-cpp.
set -euo pipefail
# shellcheck source=tests/e2e/manual/sandbox.sh
source "$(dirname "$0")/manual/sandbox.sh"
mkdir "$WORK_DIR"
cd "$WORK_DIR"

export LOCKSTEP_ZK=127.0.0.1:$BASE_PORT
lockstep serve --dev --http $((BASE_PORT + 1)) --log-format json >serve.log 2>&1 &
until grep -qs leading serve.log; do
  kill -0 $!
  sleep 0.1
done
echo '{"dataset": "index", "services": {"a": {}}, "windows": ["Mon 09:00-10:00 Europe/Paris"]}' >spec.json
lockstep apply spec.json
curl -fsS "http://127.0.0.1:$((BASE_PORT + 1))/metrics" >metrics
grep -q '^lockstep_build_info{.*} 1$' metrics || fail "$(<metrics)"
