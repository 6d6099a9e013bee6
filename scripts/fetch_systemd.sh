#!/bin/sh
# Packs a small Debian that boots with systemd into .tools/systemd.tar, for the tests. Its packages come from
# this machine's own apt sources, and nothing is installed into the machine.
set -eu

target="$(cd "$(dirname "$0")/.." && pwd)/.tools/systemd.tar"
[ -f "$target" ] && exit 0
if [ "$(id -u)" != 0 ]; then
	echo "The tests under systemd need root, so their host is not fetched."
	exit 0
fi

mkdir -p "$(dirname "$target")"
work="$(mktemp -d "$target.XXXXXX")"
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
cd "$work"
apt-get download -qq mmdebstrap
dpkg-deb -x mmdebstrap_*.deb unpacked

. /etc/os-release
sources=/etc/apt/sources.list.d/$ID.sources
[ -f "$sources" ] || sources=/etc/apt/sources.list
# With --mount, what mmdebstrap mounts is gone when it ends, however it ends.
unshare --mount unpacked/usr/bin/mmdebstrap --quiet --mode=root --variant=minbase \
	--include=systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,openssh-server,sudo,procps,python3,python3-pip-whl \
	"$VERSION_CODENAME" host.tar "$sources"
mv host.tar "$target"
