# shellcheck shell=bash
# Sourced by the scripts in scripts/: reports usage errors, installs packages and builds.

repo_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build_dir=${LOCKSTEP_BUILD_DIR:-$repo_root/build}

# What every script needs to build and run the programs, the example and the tests.
base_packages=(
  ninja-build ccache pkg-config zookeeper libzookeeper-mt-dev libboost1.81-dev
  nlohmann-json3-dev libcli11-dev libfmt-dev libspdlog-dev libssl-dev libcurl4-openssl-dev
  libarchive-dev libsimdjson-dev libxxhash-dev zlib1g-dev libsystemd-dev prometheus-cpp-dev
  libcctz-dev tzdata libcpp-httplib-dev libgtest-dev libgmock-dev libbenchmark-dev
)

# exit_with_usage_error MESSAGE: prints MESSAGE and exits with code 2.
exit_with_usage_error() {
  echo "${0##*/}: $*" >&2
  exit 2
}

# run_as_root COMMAND...
run_as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# require_version NAME MINIMUM ACTUAL: ACTUAL is empty if the program is missing.
require_version() {
  [[ -z $3 ]] || ! printf '%s\n' "$2" "$3" | sort --check=quiet --version-sort || return 0
  exit_with_usage_error "Lockstep needs $1 $2 or later, but found ${3:-none}." \
    "The scripts do not install it; see docs/install.md"
}

require_toolchain() {
  require_version GCC 16 "$("${CXX:-c++}" -dumpfullversion 2>/dev/null)"
  require_version CMake 4.4 "$(cmake --version 2>/dev/null | sed -n 's/^cmake version //p')"
}

# The directories of GCC's C++ standard library, for Clang's tools.
list_standard_include_directories() {
  "${CXX:-c++}" -E -x c++ -v /dev/null 2>&1 | sed -n 's|^ \(/[^ ]*/c++[^ ]*\)$|\1|p'
}

# install_packages [EXTRA...]: installs whichever base and extra packages are missing.
install_packages() {
  local package missing_packages=()
  require_toolchain
  for package in "${base_packages[@]}" "$@"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
      missing_packages+=("$package")
    fi
  done
  ((${#missing_packages[@]})) || return 0
  echo "Installing ${missing_packages[*]}"
  run_as_root apt-get update -qq
  run_as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing_packages[@]}" >/dev/null
}

# configure_build [CMAKE_OPTION...]
configure_build() {
  local generator_flags=(-G Ninja)
  # An already configured build directory keeps its generator.
  [[ ! -f $build_dir/CMakeCache.txt ]] || generator_flags=()
  cmake -S "$repo_root" -B "$build_dir" "${generator_flags[@]}" --log-level=WARNING "$@" >/dev/null
}

# build_targets TARGET...
build_targets() {
  CCACHE_BASEDIR=$repo_root cmake --build "$build_dir" --parallel "$(nproc)" --target "$@"
}
