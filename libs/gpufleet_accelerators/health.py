"""Turns problems and checks into verdicts."""

from collections.abc import Iterable

from gpufleet.common.v1 import health_pb2, problem_pb2
from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.health_pb2 import Health, HealthStatus
from gpufleet.common.v1.problem_pb2 import Problem
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.problems import PROBE_CODES

_VERDICTS = {
    problem_pb2.SEVERITY_ERROR: health_pb2.HEALTH_STATUS_UNHEALTHY,
    problem_pb2.SEVERITY_WARNING: health_pb2.HEALTH_STATUS_DEGRADED,
}


def mark_faulty_unallocatable(findings: Findings) -> None:
    """Makes each accelerator with an error unallocatable. A failed probe is not a hardware error."""
    faults = [
        problem
        for problem in findings.problems
        if problem.code not in PROBE_CODES
        and (problem.severity == problem_pb2.SEVERITY_ERROR or problem.code == "gpu_passthrough")
    ]
    for accelerator in findings.accelerators:
        if any(_concerns(fault, accelerator) for fault in faults):
            accelerator.allocatable = False


def judge(vendors: Iterable[Findings]) -> Health:
    health = Health(status=health_pb2.HEALTH_STATUS_HEALTHY)
    for findings in vendors:
        relevant = [problem for problem in findings.problems if _verdict([problem]) != _verdict([])]
        health.status = max(health.status, _verdict(relevant))
        health.checks.extend(findings.checks)
        for accelerator in findings.accelerators:
            own = [problem for problem in relevant if _concerns(problem, accelerator)]
            codes = sorted({problem.code for problem in own})
            health.accelerators.add(accelerator_id=accelerator.id, status=_verdict(own), problem_codes=codes)
    return health


def _concerns(problem: Problem, accelerator: Accelerator) -> bool:
    return problem.accelerator_id in ("", accelerator.id, accelerator.parent_id)


def _verdict(problems: list[Problem]) -> HealthStatus.ValueType:
    skipped = any(problem.code in ("check_skipped", "accelerator_unsupported") for problem in problems)
    floor = health_pb2.HEALTH_STATUS_UNVERIFIED if skipped else health_pb2.HEALTH_STATUS_HEALTHY
    return max((_VERDICTS.get(problem.severity, floor) for problem in problems), default=floor)
