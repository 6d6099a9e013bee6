#!/bin/sh
# Puts conda-forge's Podman and Debian's name server for it under .tools, for the tests.
set -eu
cd "$(dirname "$0")/.."

test -x .tools/podman/bin/podman ||
	micromamba create --yes --quiet --prefix "$PWD/.tools/podman" --channel conda-forge 'podman=5.8'
scripts/unpack_debian.sh aardvark aardvark-dns
