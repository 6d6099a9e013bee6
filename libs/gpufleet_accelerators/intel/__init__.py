"""Detects Intel's GPUs and its Gaudi accelerators. They share a vendor's name and nothing else."""

from gpufleet_accelerators import problems
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.intel import gaudi, gpus
from gpufleet_accelerators.machine import Machine


def probe(machine: Machine, findings: Findings) -> None:
    # Gaudi is last, so its driver is the one that is reported, and its tool delays nothing.
    for family in (gpus, gaudi):
        try:
            family.probe(machine, findings)
        except Exception as error:
            findings.report(problems.probe_crashed(error))
