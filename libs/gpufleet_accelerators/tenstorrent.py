from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine


def probe(machine: Machine, findings: Findings) -> None:
    pass
