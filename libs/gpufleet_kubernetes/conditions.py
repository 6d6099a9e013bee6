"""Recognizes the node conditions that report an accelerator fault.

Each monitor names its own, so they are told by their words. A fault is a condition that is True and named
for trouble, as `XIDErrors`, or one that is False and named for health, as `AcceleratedHardwareReady`.
Where the name only says what was checked, as `GpuBus`, the reason decides.
"""

import re
from collections.abc import Mapping

from gpufleet_kubernetes import fields
from gpufleet_kubernetes.fields import Object

# Short words count only in these cases: `MaxIdle` holds no Xid, and `Output` no TPU.
_ACCELERATOR = re.compile(
    r"(?i:gpu|nvidia|nvlink|nvswitch|nvml|fabricmanager|dcgm|cuda|rocm|gaudi|neuron|accelerator"
    r"|acceleratedhardware)|XID|Xid|(?<![A-Za-z])s?xid|TPU|Tpu|Smi(?![a-z])"
)
_BESIDE_THE_CARDS = re.compile(
    r"(?i)exporter|dcgmservice|metrics|monitoring|detector|networkoperator|gpudirect|toleran|failover"
    r"|(?:update|upgrade|capacity)available"
)
_TROUBLE = re.compile(
    r"(?i)error|fail|(?<!de)fault|problem|unhealthy|unavailable|not(?:ready|healthy)|missing|lost|fall?en|fell"
    r"|inactive|invalid|degraded|mismatch|throttl|remap|corrupt|unresponsive|issue|broken|offline"
    r"|overheat|disconnect|(?:reset|reboot)(?:required|pending)|needsre(?:set|boot)|(?-i:Bad(?![a-z]))"
    r"|(?:watch|down|hung|(?<!c)hang|xids?[0-9]*|ecc)$"
)
_HEALTH = re.compile(
    r"(?i)(?:(?<!not)ready|(?<!not)(?<!un)healthy|(?<!un)available|passed|free)$|(?-i:O[Kk])$"
)
_NEGATED = re.compile(r"No(?![a-z])|Not(?![a-z]|Ready|Healthy)")
_HEALTH_CHECK = re.compile(r"(?i)health(?:check)?$")


def of(node: Object) -> list[dict[str, str]]:
    """Without their times and messages, which change while the condition does not."""
    conditions = map(fields.texts, fields.entries(fields.section(node, "status"), "conditions"))
    return [{key: condition.get(key, "") for key in ("type", "status", "reason")} for condition in conditions]


def is_fault(condition: Mapping[str, str]) -> bool:
    name, status, reason = condition["type"], condition["status"].lower(), condition["reason"]
    is_bad = bool(_TROUBLE.search(reason)) and not _NEGATED.search(reason)
    if _BESIDE_THE_CARDS.search(name):
        return False
    if not _ACCELERATOR.search(name):
        return status == "true" and is_bad and bool(_TROUBLE.search(name) and _ACCELERATOR.search(reason))
    if _HEALTH.search(name) or (_NEGATED.match(name) and _TROUBLE.search(name)):
        return status == "false"
    if _HEALTH_CHECK.search(name):
        # Monitors disagree on which status is the good one.
        return status != "unknown" and (is_bad or (status == "false" and not reason))
    return status == "true" and (is_bad or bool(_TROUBLE.search(name)))
