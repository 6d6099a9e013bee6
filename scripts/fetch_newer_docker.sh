#!/bin/sh
# Unpacks Debian 13's Docker Engine, client and buildx under .tools/docker-26, for the tests of builds.
# They run with the runc of .tools/docker. It installs nothing into the machine.
set -eu

scripts="$(cd "$(dirname "$0")" && pwd)"
[ -d "$scripts/../.tools/docker-26" ] && exit 0

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
mkdir -p "$work/lists/partial"
touch "$work/status"
# shellcheck disable=SC2016
mirror="$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$work/sources.list"
cat >"$work/apt.conf" <<END
Dir::Etc::sourcelist "$work/sources.list";
Dir::Etc::sourceparts "-";
Dir::State::lists "$work/lists";
Dir::State::status "$work/status";
Dir::Cache "$work";
END
export APT_CONFIG="$work/apt.conf"
apt-get update -qq
"$scripts/unpack_debian.sh" docker-26 docker.io docker-cli docker-buildx containerd
