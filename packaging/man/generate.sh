#!/usr/bin/env bash
# generate.sh PROGRAM PAGE.1.gz: writes a man page from the --help of the program and its commands.
set -euo pipefail
program=$1
program_name=${program##*/}
script_directory=$(dirname "$0")

print_command_sections() {
  local help command
  help=$("$program" "$@" --help)
  awk -v program="$program_name" -v command="$*" -f "$script_directory/help_to_roff.awk" <<<"$help"
  sed -n '/^Subcommands:/,/^$/s/^  \([a-z-]\+\).*/\1/p' <<<"$help" | while read -r command; do
    print_command_sections "$@" "$command"
  done
}

{
  echo ".TH ${program_name^^} 1 \"\" \"$("$program" --version)\" Lockstep"
  print_command_sections
  cat "$script_directory/$program_name.roff"
} | gzip -9n >"$2"
