import pytest

from gpufleet.common.v1.health_pb2 import HEALTH_STATUS_UNHEALTHY
from tests.support.kubernetes import gpu_node, node
from tests.support.kubernetes_nodes import faults, offered, read

FAULT_IF_TRUE = """
    SysLogsXIDError SysLogsSXIDError SysLogsGPUFallenOff GpuMemWatch GpuNvlinkWatch GpuThermalWatch GPUMissing
    XIDErrors NVLinkStatusInactive GPUClockThrottling UnhealthyNvidiaDevicePlugin XidCriticalError
    NebiusGPUError GPUECCRemapPending NvidiaSmiProblem GPUNotReady GpuUnhealthy GPUResetRequired
    GcmSmiEccProblem GPUXid79 GpuResetPending GPUNeedsReset GPUOffline GPUOverheat DcgmDiagFailed BadGPU
"""
FAULT_IF_FALSE = """
    AcceleratedHardwareReady GPUHealthy NVLinkHealthy nvidia.com/GPUReady NoGPUErrors GpuOK
    GPUErrorFree GPUHealth
"""
NEVER = """
    MemoryPressure KernelDeadlock KernelReady NetworkingReady IBLinkFlapping MaxIdleError OutputError
    AcceleratedNetworkingReady GPUDefaultConfig GPUConfigChange GPUPresent NvidiaDcgmExporterUnavailable
    GPUDriverUpgradeAvailable GPUMetricsAvailable GpuMonitoringReady NvidiaNetworkOperatorReady
    GPUDirectRDMAReady GpuProblemDetectorRunning GPUFaultTolerant SmithError
"""


def with_condition(item, name, status, **more):
    item["status"]["conditions"].append({"type": name, "status": status, **more})
    return read(item)


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        (name, bad)
        for names, bad in ((FAULT_IF_TRUE, "True"), (FAULT_IF_FALSE, "False"), (NEVER, None))
        for name in names.split()
    ],
)
def test_a_condition_is_a_fault_in_one_status_at_most(name, bad):
    for status in ("True", "False", "Unknown"):
        instance = with_condition(gpu_node(), name, status)
        is_fault = status == bad
        assert faults(instance) == (["gpu_fault_condition"] if is_fault else [])
        assert (not offered(instance), instance.health.status == HEALTH_STATUS_UNHEALTHY) == (
            is_fault,
            is_fault,
        )


@pytest.mark.parametrize("name", ["GpuBus", "GpuCount", "GpuPcie", "NvlinkSpeed", "DcgmiHealth", "Rocminfo"])
def test_the_reason_decides_where_the_name_only_says_what_was_checked(name):
    def is_fault(status, reason):
        return bool(faults(with_condition(gpu_node(), name, status, reason=name + reason)))

    assert is_fault("True", "HasIssues")
    assert not any(is_fault(*each) for each in [("False", "HasNoIssues"), ("True", "IsHealthy")])
    assert not is_fault("Unknown", "HasIssues")


@pytest.mark.parametrize(("reason", "expected"), [("GPUFallenOffBus", True), ("DiskFailed", False)])
def test_a_general_condition_may_name_the_gpu_in_its_reason(reason, expected):
    assert bool(faults(with_condition(gpu_node(), "HardwareFailure", "True", reason=reason))) == expected


def test_nvsentinels_reason_marks_a_check_of_any_name():
    instance = with_condition(gpu_node(), "GpuCheck", "True", reason="GpuCheckIsNotHealthy")
    assert "GpuCheck is True (GpuCheckIsNotHealthy)" in instance.info.problems[0].message


def test_a_node_that_shows_no_gpu_may_have_lost_it_but_need_not_have_one_ready():
    assert faults(with_condition(node(), "GPUMissing", "True")) == ["gpu_fault_condition"]
    assert faults(with_condition(node(), "GPUReady", "False")) == []
