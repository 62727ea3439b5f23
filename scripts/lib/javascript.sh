# shellcheck shell=bash
# Sourced after setup.sh: installs and runs ESLint and tsc.

javascript_lint_packages=(eslint@10.18.0 @eslint/js@10.0.1 typescript@7.1.2)

# These have no type annotations, and are not linted. Every other JavaScript file is.
untyped_javascript_files=(
  coordinator/dashboard/page/{capacity,contact,dom,format,history,layout,main,marks}.js
  coordinator/dashboard/page/{mesh,nodes,place,poll,reasons,summary,swarm,tree}.js
)

# install_from_npm PREFIX_NAME PACKAGE...: installs into $build_dir/tools/PREFIX_NAME/node_modules.
install_from_npm() {
  local prefix=${build_dir:?}/tools/$1
  shift
  require_version Node.js 26 "$(node --version 2>/dev/null | sed 's/^v//')"
  # Written last, so that an interrupted or different installation is made again.
  local stamp_file=$prefix/.installed
  [[ ! -f $stamp_file || $(<"$stamp_file") != "$*" ]] || return 0
  echo "Installing $* from npm"
  rm -rf "$prefix"
  mkdir -p "$prefix"
  npm install --prefix "$prefix" --save-exact --ignore-scripts --no-audit --no-fund "$@" >/dev/null
  echo "$*" >"$stamp_file"
}

# lint_javascript: the working directory must be $repo_root.
lint_javascript() {
  install_from_npm javascript "${javascript_lint_packages[@]}"
  local modules_directory=${build_dir:?}/tools/javascript/node_modules file typed_files
  mapfile -t typed_files < <(find agent common coordinator docs packaging scripts sdk tests \
    -name '*.js' -o -name '*.[cm]js' | grep -vxFf <(printf '%s\n' "${untyped_javascript_files[@]}"))
  # --checkJs would also check the untyped files that these import, so each file has the directive.
  for file in "${typed_files[@]}"; do
    if [[ $(head -n 1 "$file") != '// @ts-check' ]]; then
      echo "$file:1: the first line must be '// @ts-check', or tsc does not check the file" >&2
      return 1
    fi
  done
  NODE_PATH=$modules_directory "$modules_directory/.bin/eslint" --max-warnings 0 \
    eslint.config.cjs "${typed_files[@]}"
  "$modules_directory/.bin/tsc" --noEmit --allowJs --strict --target esnext --module preserve \
    --lib esnext,dom "${typed_files[@]}"
}
