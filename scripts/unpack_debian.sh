#!/bin/sh
# `unpack_debian.sh NAME PACKAGE...` unpacks Debian's packages under .tools/NAME. It installs nothing into the machine.
set -eu

target="$(cd "$(dirname "$0")/.." && pwd)/.tools/$1"
shift
[ -d "$target" ] && exit 0

mkdir -p "$(dirname "$target")"
work="$(mktemp -d "$target.XXXXXX")"
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
apt-get download -qq "$@"
for package in *.deb; do dpkg-deb -x "$package" unpacked; done
mv unpacked "$target"
