#!/usr/bin/env bash
# Builds the Debian packages and tests their contents. They are unpacked, never installed.
set -euo pipefail
build_dir=$(realpath "$LOCKSTEP_BUILD_DIR")
# shellcheck source=tests/e2e/packaging/common.sh
source "$(dirname "$0")/common.sh"
usr_dir=$temp_dir/root/usr

unpack_packages() {
  local package
  run_quietly cpack --config "$build_dir/CPackConfig.cmake" -G DEB -B debs
  for package in lockstep lockstep-agent liblockstep-dev; do
    dpkg-deb --extract debs/"$package"_*.deb root
    dpkg-deb --control debs/"$package"_*.deb "$package.control"
  done
  for package in lockstep lockstep-agent; do
    grep -q '^Depends: .*libzookeeper-mt' "$package.control/control" || fail "$package: Depends"
    [[ $("$usr_dir/bin/$package" --version) == \
      "$package $(dpkg-deb --field debs/"$package"_*.deb Version)" ]] || fail "$package --version"
  done
  cmp {"$repo_root/packaging","$usr_dir/share/lockstep"}/prometheus/lockstep.rules.yml
}

check_units() {
  local units=("$usr_dir"/lib/systemd/system/{lockstep,lockstep-agent@}.service)
  # The standard targets, on which every service depends.
  cp -r /lib/systemd/system/*.target "$usr_dir/lib/systemd/system"
  run_quietly systemd-analyze verify --root="$temp_dir/root" --man=no lockstep.service \
    lockstep-agent@web.service
  # It exits 0 on a setting that it ignores.
  ! grep lockstep output.log || fail "systemd-analyze reported warnings"
  for unit in "${units[@]}"; do
    run_quietly systemd-analyze security --offline=true --threshold=35 "$unit"
  done
  grep -qx KillMode=process "${units[1]}" || fail "a restart would kill HAProxy"
  ! grep -E '^(RuntimeDirectory|PrivateTmp|DynamicUser)=' "${units[1]}" ||
    fail "stopping the unit would remove that resource from HAProxy"
}

# list_completions WORD...: what Tab offers for the last word.
list_completions() (
  set +eu
  # shellcheck source=/dev/null
  source /usr/share/bash-completion/bash_completion
  # shellcheck source=/dev/null
  source "$usr_dir/share/bash-completion/completions/$1"
  PATH=$usr_dir/bin:$PATH COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMP_LINE=$*
  COMP_POINT=${#COMP_LINE}
  _lockstep "$1" 2>/dev/null
  echo "${COMPREPLY[*]}"
)

expect_completions() {
  local completions
  completions=$(list_completions "${@:2}")
  [[ $completions == "$1" ]] || fail "after '${*:2}', Tab offers '$completions' and not '$1'"
}

# check_command PROGRAM [COMMAND...]: its man page and completion have all its options and commands.
check_command() {
  local help completions word
  help=$("$usr_dir/bin/$1" "${@:2}" --help)
  [[ -e $1.txt ]] || zcat "$usr_dir/share/man/man1/$1.1.gz" |
    groff -man -Tascii -P-cbou -rLL=300n -ww >"$1.txt" 2>output.log
  [[ ! -s output.log ]] || fail "the man page of $1: $(<output.log)"
  local heading="${*^^}"
  (($# > 1)) || heading=NAME
  sed -n "/^$heading\$/,/^LOCKSTEP /p" "$1.txt" >section
  completions=" $(list_completions "$@" --) "
  while read -r word; do
    grep -qE -- "^ +(-h,)?$word( |\$)" section || fail "the man page of $* lacks $word"
    [[ $completions == *" $word "* ]] || fail "the completion of $* lacks $word"
  done < <(grep -oP '^  (-h,)?\K--[a-z-]+' <<<"$help")
  while read -r word; do
    [[ " $(list_completions "$@" "") " == *" $word "* ]] || fail "the completion of $* lacks $word"
    check_command "$@" "$word"
  done < <(awk '/^Subcommands:/ { in_list = 1; next } !NF { in_list = 0 } in_list { print $1 }' \
    <<<"$help")
}

check_help() {
  : >output.log
  check_command lockstep
  check_command lockstep-agent
  grep -qx 'LOCKSTEP NODE DRAIN' lockstep.txt || fail "the man page lacks the nested subcommands"
  expect_completions 'rollout rollback' lockstep roll
  expect_completions 'resume retry remove' lockstep node re
  expect_completions 'sequential exclusive' lockstep lock --kind ''
  expect_completions json lockstep-agent --log-format j
  expect_completions '' lockstep --zk ''
  expect_completions lockstep.txt lockstep apply lockstep.t
  expect_completions lockstep.txt lockstep-agent --config lockstep.t
}

check_sdk() {
  configure_consumer routing -DCMAKE_PREFIX_PATH="$usr_dir"
  check_routing_only_consumer routing

  configure_consumer caching -DCMAKE_PREFIX_PATH="$usr_dir" -DCOMPONENTS='cache_backends;cache_stores'
  run_quietly cmake --build caching/build --target cached
  (cd "$usr_dir/include/lockstep" && find . -name '*.h' -printf '#include "%P"\n') >every_header.cc
  run_quietly g++ -std=c++20 -fsyntax-only -I "$usr_dir/include/lockstep" every_header.cc

  ! cmake -S caching -B caching/build -DCOMPONENTS=cache_oracle >output.log 2>&1 ||
    fail "an unknown component was found"
  grep -q 'lacks Lockstep::cache_oracle' output.log || fail "$(<output.log)"
}

unpack_packages
check_units
check_help
run_manual_page "$usr_dir" tutorial.md#update-two-services-together
run_manual_page "$usr_dir" tutorial.md#update-an-http-service
check_sdk
run_quietly "$script_directory/scripts_test.sh" "$temp_dir"
