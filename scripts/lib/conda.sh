# shellcheck shell=bash
# Sourced after setup.sh: installs programs that Debian lacks from conda-forge.

# install_from_conda PREFIX_NAME PACKAGE...: installs into $build_dir/tools/PREFIX_NAME/bin.
# Fails if micromamba is missing or cannot install them.
install_from_conda() {
  local prefix=${build_dir:?}/tools/$1
  shift
  # Written last, so that an interrupted or different installation is made again.
  local stamp_file=$prefix/.installed
  [[ ! -f $stamp_file || $(<"$stamp_file") != "$*" ]] || return 0
  command -v micromamba >/dev/null || return 1
  echo "Installing $* from conda-forge"
  rm -rf "$prefix"
  micromamba create --yes --quiet --prefix "$prefix" \
    --override-channels --channel conda-forge "$@" >/dev/null || return 1
  echo "$*" >"$stamp_file"
}
