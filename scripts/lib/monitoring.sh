# shellcheck shell=bash
# Sourced after setup.sh: installs what the tests of the dashboard and the metrics need.

browser_packages=(chromium chromium-driver fonts-dejavu-core python3-selenium python3-kazoo)

# Installing Debian's prometheus would start a server, so only promtool is taken out of the package.
install_promtool() {
  local directory=${build_dir:?}/tools/prometheus
  [[ ! -x $directory/promtool ]] || return 0
  echo "Unpacking promtool"
  rm -rf "$directory"
  mkdir -p "$directory/package"
  run_as_root apt-get update -qq
  (cd "$directory/package" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" prometheus)
  dpkg-deb --extract "$directory"/package/*.deb "$directory/package"
  mv "$directory/package/usr/bin/promtool" "$directory"
  rm -r "$directory/package"
}

install_monitoring_tools() {
  install_packages "${browser_packages[@]}"
  install_promtool
}
