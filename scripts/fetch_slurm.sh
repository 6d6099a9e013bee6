#!/bin/sh
# Unpacks Debian's Slurm under .tools/slurm, for the benchmarks. It installs nothing into the machine.
set -eu

target="$(cd "$(dirname "$0")/.." && pwd)/.tools/slurm"
[ -d "$target" ] && exit 0

mkdir -p "$(dirname "$target")"
work="$(mktemp -d "$target.XXXXXX")"
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
apt-get download -qq slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 liblua5.1-0 libmunge2
for package in *.deb; do dpkg-deb -x "$package" unpacked; done
mv unpacked "$target"
