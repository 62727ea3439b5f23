# shellcheck shell=bash
# Sourced after setup.sh: builds the released programs, from which the upgrade tests start.

# Oldest first. The tests use the last.
released_commits=(
  cee88828e6d666f1015ad2efe726e43dd92405a7
)

# A unity build halves the compile time. These released sources have names that would collide in it.
released_non_unity_sources=(agent/sidecar/sidecar.cc common/leader/failures.cc)

# build_released_programs: builds lockstep and lockstep-agent from the unchanged sources of the
# latest release, into $build_dir/released/bin. Does nothing if they are already there.
build_released_programs() {
  local commit=${released_commits[-1]} prefix=${build_dir:?}/released
  # Only the runtime package: libzookeeper-st-dev conflicts with libzookeeper-mt-dev, whose headers
  # are the same.
  install_packages git libzookeeper-st2
  # Written last, so that an interrupted build or a different commit is built again.
  local stamp_file=$prefix/.installed
  [[ ! -f $stamp_file || $(<"$stamp_file") != "$commit" ]] || return 0
  git -C "${repo_root:?}" cat-file -e "$commit^{commit}" 2>/dev/null ||
    exit_with_usage_error "the released commit $commit is not in $repo_root;" \
      "the upgrade tests need a full clone (in a shallow one, run: git fetch --unshallow)"

  echo "Building the released programs from commit ${commit:0:7}"
  local temp_dir=$prefix/scratch
  rm -rf "$prefix"
  mkdir -p "$temp_dir/source" "$prefix/bin"
  git -C "$repo_root" archive "$commit" | tar -x -C "$temp_dir/source"

  local source
  for source in "${released_non_unity_sources[@]}"; do
    echo "cmake_language(DEFER CALL set_source_files_properties $source DIRECTORY ${source%%/*}" \
      "PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)"
  done >"$temp_dir/unity.cmake"

  local log_file=$prefix/build.log
  if ! {
    cmake -S "$temp_dir/source" -B "$temp_dir/build" -G Ninja \
      -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-w -DCCACHE=OFF -DCMAKE_UNITY_BUILD=ON \
      -DCMAKE_UNITY_BUILD_BATCH_SIZE=20 -DCMAKE_PROJECT_INCLUDE="$temp_dir/unity.cmake" \
      -DCMAKE_EXE_LINKER_FLAGS=-s -DLOCKSTEP_CACHE=OFF -DLOCKSTEP_TESTS=OFF -DLOCKSTEP_EXAMPLES=OFF \
      -DZOOKEEPER_ST_LIBRARY="$(dpkg-query -L libzookeeper-st2 | grep '/libzookeeper_st\.so\.2$')" &&
      cmake --build "$temp_dir/build" --parallel "$(nproc)" --target lockstep lockstep-agent
  } >"$log_file" 2>&1; then
    tail -n 30 "$log_file" >&2
    echo "${0##*/}: cannot build commit $commit; the full log is $log_file" >&2
    return 1
  fi
  mv "$temp_dir"/build/bin/{lockstep,lockstep-agent} "$prefix/bin"
  rm -rf "$temp_dir"
  echo "$commit" >"$stamp_file"
}
