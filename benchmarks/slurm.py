"""A private Slurm of one node on loopback, tuned to start jobs as soon as it can."""

import importlib
import os
import platform
import socket
import subprocess
from pathlib import Path

from benchmarks.harness import Bench, wait_until
from benchmarks.large_fleet import free_port

_CONFIGURATION = """\
ClusterName=bench
SlurmctldHost={hostname}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/none
CredType=cred/none
SlurmUser=root
PluginDir={plugins}
PlugStackConfig={folder}/none
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
NodeName=n1 NodeAddr=127.0.0.1 Sockets=1 CoresPerSocket={cores} ThreadsPerCore=1 RealMemory=8000
PartitionName=p Nodes=n1 Default=YES State=UP
"""


class Slurm:
    """Each of its cores stands for a GPU."""

    def __init__(self, bench: Bench, cores: int) -> None:
        # By name, as the tests are not typed.
        needs = importlib.import_module("tests.support.needs")
        self._bench, self._folder, self._usr = bench, bench.folder / "slurm", Path(needs.TOOLS, "slurm/usr")
        if os.geteuid() != 0 or not self._usr.is_dir():
            needs.missing("root, and Slurm from scripts/fetch_slurm.sh")
        libraries = self._usr / f"lib/{platform.machine()}-linux-gnu"
        (self._folder / "spool").mkdir(parents=True)
        (configuration := self._folder / "slurm.conf").write_text(
            _CONFIGURATION.format(
                hostname=socket.gethostname().partition(".")[0],
                controller_port=free_port(),
                node_port=free_port(),
                plugins=libraries / "slurm-wlm",
                folder=self._folder,
                cores=cores,
            )
        )
        self._environment = bench.environment | {
            "SLURM_CONF": str(configuration),
            "LD_LIBRARY_PATH": f"{libraries}:{libraries / 'slurm-wlm'}",
        }
        self._start("slurmctld-wlm", until="(Running as primary controller)")
        step_daemon = self._usr / "sbin/slurmstepd-wlm"
        self._start("slurmd-wlm", "-N", "n1", "-d", step_daemon, until="(slurmd-wlm started on)")
        wait_until(lambda: self._run("sinfo", "--noheader", "--format", "%t") == "idle")

    def sbatch(self, script: str, *flags: str) -> None:
        self._run("sbatch", "--ntasks", "1", "--chdir", self._folder, *flags, "--wrap", script)

    def wait_until_idle(self) -> None:
        wait_until(lambda: not self._run("squeue", "--noheader"))

    def _start(self, daemon: str, *flags: str | Path, until: str) -> None:
        command = self._usr / "sbin" / daemon, "-D", *flags
        self._bench.start(*command, until=until, environment=self._environment)

    def _run(self, program: str, *arguments: str | Path) -> str:
        command = self._usr / "bin" / program, *arguments
        return subprocess.check_output(command, env=self._environment, text=True).strip()
