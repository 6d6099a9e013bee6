#!/bin/sh
# Unpacks Debian's Docker Engine under .tools/docker, for the tests. It installs nothing into the machine.
exec "$(dirname "$0")/unpack_debian.sh" docker \
	docker.io containerd runc tini busybox-static libdevmapper1.02.1 libseccomp2 \
	iptables libip4tc2 libip6tc2 libxtables12
