"""Turns the shim's figures into the text that Prometheus reads."""

from collections.abc import Iterator

from prometheus_client import Metric

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.readings_pb2 import Readings
from gpufleet_rpc import exposition
from gpufleet_rpc.request_counts import RequestCounts
from gpufleet_shim.facts.monitor import Monitor
from gpufleet_shim.facts.readings import Sampler

_LABELS = ("gpu", "index", "vendor", "model")
# The field, the metric, what it is, and the factor to Prometheus's base unit.
_READINGS = (
    ("utilization_percent", "utilization_ratio", "The share of the time in which it computes.", 0.01),
    ("memory_used_mib", "memory_used_bytes", "Its memory that is in use.", 2**20),
    ("temperature_celsius", "temperature_celsius", "The chip's temperature.", 1),
    ("power_watts", "power_watts", "The power that it draws.", 1),
)


async def page(sampler: Sampler, monitor: Monitor, counts: RequestCounts) -> bytes:
    readings = await sampler.latest()
    own = exposition.requests("shim", counts.by_method_and_code)
    return exposition.render([*_of_gpus(monitor.facts.info, readings), *own])


def _of_gpus(info: InstanceInfo, readings: Readings) -> Iterator[Metric]:
    labels = {
        accelerator.id: (
            accelerator.id,
            str(accelerator.index) if accelerator.HasField("index") else "",
            accelerator.vendor,
            accelerator.name,
        )
        for accelerator in info.accelerators
    }
    sizes = (
        (labels[accelerator.id], accelerator.memory_mib * 2**20)
        for accelerator in info.accelerators
        if accelerator.memory_mib
    )
    yield exposition.gauge("gpufleet_gpu_memory_total_bytes", "Its memory.", _LABELS, sizes)
    for field, name, description, factor in _READINGS:
        series = (
            (labels[reading.accelerator_id], round(getattr(reading, field) * factor, 6))
            for reading in readings.accelerators
            if reading.accelerator_id in labels and reading.HasField(field)  # type: ignore[arg-type]
        )
        yield exposition.gauge(f"gpufleet_gpu_{name}", description, _LABELS, series)
