#!/bin/sh
# Unpacks Debian's Slurm under .tools/slurm, for the benchmarks. It installs nothing into the machine.
exec "$(dirname "$0")/unpack_debian.sh" slurm \
	slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 liblua5.1-0 libmunge2
