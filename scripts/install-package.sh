#!/bin/sh
# Installs programs from Debian's or Ubuntu's packages.
set -eu
if ! command -v apt-get >/dev/null; then
  echo "Install $* with your system's package manager, then run this again." >&2
  exit 1
fi
[ "$(id -u)" = 0 ] && sudo= || sudo=sudo
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"
