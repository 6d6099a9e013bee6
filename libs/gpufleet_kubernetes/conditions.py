"""The node conditions that report a fault of its accelerators.

Each monitor names its own, so they are told by their words. A fault is a condition that is True and named
for trouble, as `XIDErrors`, or one that is False and named for health, as `AcceleratedHardwareReady`.
"""

import re
from collections.abc import Mapping

from gpufleet_kubernetes import fields
from gpufleet_kubernetes.fields import Object

# Short words count only in these cases: `MaxIdle` holds no Xid, and `Output` no TPU.
_ACCELERATOR = re.compile(
    r"(?i:gpu|nvidia|nvlink|nvswitch|nvml|fabricmanager|cuda|rocm|gaudi|neuron|accelerator|acceleratedhardware)"
    r"|XID|Xid|(?<![A-Za-z])s?xid|TPU|Tpu"
)
_MONITORING = re.compile(r"(?i)exporter|dcgmservice")
_TROUBLE = re.compile(
    r"(?i)error|fail|(?<!de)fault|problem|unhealthy|unavailable|not(?:ready|healthy)|missing|lost|fall?en|fell"
    r"|inactive|invalid|degraded|mismatch|throttl|remap|corrupt|unresponsive|(?:reset|reboot)required"
    r"|(?:watch|down|hung|(?<!c)hang|xids?|ecc)$"
)
_HEALTH = re.compile(r"(?i)(?:(?<!not)ready|(?<!not)(?<!un)healthy|(?<!un)available|passed)$|(?-i:O[Kk])$")
_NEGATED = re.compile(r"No(?![a-z])")


def of(node: Object) -> list[dict[str, str]]:
    """Without their times and messages, which change while the condition does not."""
    conditions = map(fields.texts, fields.entries(fields.section(node, "status"), "conditions"))
    return [{key: each.get(key, "") for key in ("type", "status", "reason")} for each in conditions]


def is_fault(condition: Mapping[str, str]) -> bool:
    name, status = condition["type"], condition["status"].lower()
    if not _ACCELERATOR.search(name) or _MONITORING.search(name):
        return False
    if _HEALTH.search(name) or (_NEGATED.match(name) and _TROUBLE.search(name)):
        return status == "false"
    # NVSentinel gives this reason whatever a check is called.
    return status == "true" and bool(_TROUBLE.search(name) or condition["reason"].endswith("IsNotHealthy"))
