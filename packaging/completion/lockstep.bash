# shellcheck shell=bash
# Bash completion for lockstep and lockstep-agent. All that it offers comes from their --help.

_lockstep_list_subcommands() { sed -n '/^Subcommands:/,/^$/s/^  \([a-z-]\+\).*/\1/p' <<<"$1"; }

# Lines such as "--kind sequential|exclusive". A flag has no second word.
_lockstep_list_options() { sed -nE 's/^  (-.,)?(--[a-z-]+)( [^ :]+(:[^ ]+)? | [^ :]+$)?.*/\2\3/p' <<<"$1"; }

_lockstep() {
  # shellcheck disable=SC2034  # _init_completion sets them all.
  local cur prev words cword split
  _init_completion -s || return
  local command=("$1") help word option value candidates
  help=$("$1" --help 2>/dev/null)
  for word in "${words[@]:1:cword-1}"; do
    if [[ $word == -- ]]; then
      _filedir
      return
    elif [[ -n $word ]] && _lockstep_list_subcommands "$help" | grep -qxF -- "$word"; then
      command+=("$word")
      help=$("${command[@]}" --help 2>/dev/null)
    fi
  done

  while read -r option value; do
    [[ $option != "$prev" ]] || break
  done < <(_lockstep_list_options "$help")
  case $value in
    DIRECTORY) _filedir -d ;;
    FILE | PATH | HOOK | *SOURCE) _filedir ;;
    ?*) candidates=$(tr '|' '\n' <<<"$value" | grep -x '[a-z]*') ;;
    *)
      candidates=$(_lockstep_list_subcommands "$help")
      if [[ $cur == -* ]]; then
        candidates=$(_lockstep_list_options "$help" | cut -d ' ' -f 1)
      elif grep -qE '^Usage: .*(\.json|SOURCE|DIRECTORY)' <<<"$help"; then
        _filedir
      fi
      ;;
  esac
  mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -W "${candidates-}" -- "$cur")
}

complete -F _lockstep lockstep lockstep-agent
