#!/usr/bin/env bash
# scripts_test.sh DIR: runs the maintainer scripts in DIR/PACKAGE.control as dpkg would. Their paths
# are redirected into DIR, and commands that would change this machine are stubs that log.
set -euo pipefail
cd "$1"
fake_root=$PWD/fake-root
mkdir -p "$fake_root"/{bin,run/systemd/system,etc/systemd/system/multi-user.target.wants}
for command in adduser systemctl deb-systemd-invoke; do
  printf '#!/bin/sh\necho "%s $*" >>"%s"\n' "$command" "$fake_root/commands.log" \
    >"$fake_root/bin/$command"
done
printf '#!/bin/sh\ngrep -q "^adduser .* %s$" "%s"\n' "\$2" "$fake_root/commands.log" \
  >"$fake_root/bin/getent"
chmod +x "$fake_root"/bin/*

# run_maintainer_script SCRIPT ARGUMENT...
run_maintainer_script() {
  sed -E "s#/(etc|run|var)/#$fake_root&#g" "$package.control/$1" >"$fake_root/script"
  PATH=$fake_root/bin:$PATH sh "$fake_root/script" "${@:2}"
}

# expect_commands LINE...: the stubs must have logged exactly these lines, besides daemon-reload.
expect_commands() {
  diff <(printf '%s\n' "$@") <(grep -v daemon-reload "$fake_root/commands.log")
}

# check_lifecycle PACKAGE UNITS ENABLED_UNIT SETTINGS_FILE
check_lifecycle() {
  package=$1
  local enabled_unit_link=$fake_root/etc/systemd/system/multi-user.target.wants/$3
  local data_file=$fake_root/var/lib/lockstep/web/routes.json
  local expected_log=("adduser --quiet --system --group --no-create-home --home /nonexistent $package")
  : >"$fake_root/commands.log"
  run_maintainer_script postinst configure ''
  expect_commands "${expected_log[@]}"

  mkdir -p "${data_file%/*}"
  touch "$data_file" "$fake_root/etc/lockstep/$4"
  ln -s nowhere "$enabled_unit_link"
  run_maintainer_script prerm upgrade 9.0
  run_maintainer_script postrm upgrade 9.0
  run_maintainer_script postinst configure 0.1.0
  expected_log+=("deb-systemd-invoke try-restart $2")
  expect_commands "${expected_log[@]}"

  run_maintainer_script prerm remove
  run_maintainer_script postrm remove
  test -L "$enabled_unit_link"
  run_maintainer_script postrm purge
  expect_commands "${expected_log[@]}" "deb-systemd-invoke stop $2"
  test ! -L "$enabled_unit_link"
  ls "$data_file" "$fake_root/etc/lockstep/$4"
}

check_lifecycle lockstep lockstep.service lockstep.service coordinator.env
check_lifecycle lockstep-agent 'lockstep-agent@*.service' lockstep-agent@web.service agents/web.json
