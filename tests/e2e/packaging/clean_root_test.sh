#!/usr/bin/env bash
# Installs the packages in a new Debian 12 root, which has no GCC 16, and runs the manual there.
set -euo pipefail
if ((EUID != 0)); then
  echo "debootstrap and chroot need root."
  # Skipped on a developer's machine, but never in CI.
  [[ -n ${CI-} ]] && exit 1 || exit 77
fi
build_dir=$(realpath "$LOCKSTEP_BUILD_DIR")
# shellcheck source=tests/e2e/packaging/common.sh
source "$(dirname "$0")/common.sh"

# The mounts are private to the command, so removing the root afterwards cannot reach through them.
run_in_chroot() {
  # shellcheck disable=SC2016
  run_quietly unshare --mount --pid --fork --kill-child sh -ec '
    mount -t proc proc debian/proc
    mount --rbind /dev debian/dev
    exec chroot debian env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive "$@"' sh "$@"
}

run_as_user() {
  # The shell is process 1 of the namespace, and reaps the daemons that the command leaves.
  run_in_chroot setpriv --reuid nobody --regid nogroup --clear-groups bash -c '"$@"; exit' bash "$@"
}

run_quietly debootstrap --variant=minbase bookworm debian
cp /etc/hosts debian/etc/hosts
printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin debian/usr/sbin/policy-rc.d
run_quietly cpack --config "$build_dir/CPackConfig.cmake" -G DEB -B "$temp_dir/packages"
cp packages/lockstep*.deb debian/opt
cp -r --no-preserve=mode "$repo_root/tests/e2e/manual" "$script_directory/shared_libraries.sh" \
  debian/opt

install_options='-y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io'
run_in_chroot sh -c "apt-get update && apt-get install $install_options /opt/lockstep*.deb"
# With nothing but their declared dependencies.
run_as_user lockstep --version
run_as_user lockstep-agent --version
[[ $(dpkg-query --admindir debian/var/lib/dpkg -W -f '${Version}' libstdc++6) == 12.* ]] ||
  fail "the root does not have Debian 12's libstdc++"

run_in_chroot sh -c "apt-get install $install_options zookeeper haproxy curl procps python3"
for page in tutorial.md#update-{two-services-together,an-http-service}; do
  run_as_user bash /opt/manual/page_test.sh /usr/bin "/usr/share/doc/lockstep/docs/$page"
done
run_as_user bash /opt/shared_libraries.sh
