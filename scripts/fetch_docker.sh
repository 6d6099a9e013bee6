#!/bin/sh
# Unpacks Debian's Docker Engine under .tools/docker, for the tests. It installs nothing into the machine.
set -eu

target="$(cd "$(dirname "$0")/.." && pwd)/.tools/docker"
[ -d "$target" ] && exit 0

mkdir -p "$(dirname "$target")"
work="$(mktemp -d "$target.XXXXXX")"
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
apt-get download -qq docker.io containerd runc tini busybox-static libdevmapper1.02.1 libseccomp2 \
	iptables libip4tc2 libip6tc2 libxtables12
for package in *.deb; do dpkg-deb -x "$package" unpacked; done
mv unpacked "$target"
