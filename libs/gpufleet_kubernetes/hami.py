"""Reads cards and their use from the annotations of HAMi and of Volcano's vGPU plugin, derived from it."""

import json
import re
from dataclasses import dataclass, replace

from gpufleet_accelerators import limits, values
from gpufleet_kubernetes import catalogue, dialects, fields, resources
from gpufleet_kubernetes.devices import Device
from gpufleet_kubernetes.fields import Object

# HAMi's older releases have another domain.
_HAMI = ("hami.io/node-nvidia-register", "4pd.io/node-nvidia-register")
_VOLCANO = ("volcano.sh/node-vgpu-register",)
NODE_ANNOTATIONS = (*_HAMI, *_VOLCANO)
_REGISTERS = {
    resources.USUAL["nvidia"]: _HAMI,
    resources.HAMI_SHARES: _HAMI,
    resources.VOLCANO_SHARES: _VOLCANO,
}
_POD_ANNOTATIONS = ("hami.io/vgpu-devices-allocated", "volcano.sh/vgpu-ids-new")
ALL_CORES = 100


@dataclass(frozen=True, slots=True)
class Share:
    """The memory and cores of one card that are allocated to one container."""

    card: str
    memory: int
    cores: int


def cards(annotations: Object, resource: str) -> list[Device] | None:
    """The cards behind a resource. None if no register speaks of it, and empty if that cannot be read."""
    register = next(filter(None, map(annotations.get, _REGISTERS.get(resource, ()))), None)
    if not isinstance(register, str) or not register.strip():
        return None
    records = _json_records(register) if register.lstrip().startswith("[") else _colon_records(register)
    found = [_card(record) for record in records]
    return list({card.id: card for card in found if card}.values()) if all(found) else []


def shares(annotations: Object) -> tuple[Share, ...]:
    """From a pod's `UUID,NVIDIA,MEMORY,CORES:` for each card, with `;` after each container."""
    written = ";".join(text for key in _POD_ANNOTATIONS if isinstance(text := annotations.get(key), str))
    records = (record.split(",") for record in re.split("[:;]", written))
    return tuple(
        # A slice of a card in MIG mode is `UUID[TEMPLATE-POSITION]`.
        Share(_id(record[0].partition("[")[0]), values.number(record[2]) or 0, values.number(record[3]) or 0)
        for record in records
        if record[3:]
    )[: limits.MAX_ACCELERATORS]


def _json_records(register: str) -> list[Object]:
    try:
        return [fields.section(record) for record in json.loads(register)]
    except (ValueError, RecursionError):
        return []


def _colon_records(register: str) -> list[Object]:
    """HAMi writes `UUID,SHARES,MEMORY,CORES,MODEL,NUMA,HEALTH:`. Volcano leaves out the cores and NUMA."""
    records: list[Object] = []
    for record in filter(str.strip, register.split(":")):
        parts = [part.strip() for part in record.split(",")]
        has_cores = "".join(parts[3:4]).isdigit()
        keys = ("id", "count", "devmem", *(["devcore"] if has_cores else []), "type")
        rest = parts[len(keys) :]
        mode = "mps" if "mps" in rest else ""
        records.append(dict(zip(keys, parts, strict=False)) | {"health": "true" in rest, "mode": mode})
    return records


def _card(record: Object) -> Device | None:
    card_id, count = _id(record.get("id")), values.number(record.get("count"), bits=16)
    if not (card_id and count and "type" in record):
        return None
    memory = values.number(record.get("devmem")) or 0
    # Older releases put `NVIDIA-` before the product's own name.
    model = dialects.described(re.sub(r"^NVIDIA-(?=.* )", "", fields.text(record["type"])), "nvidia")
    return Device(
        card_id,
        replace(
            model,
            memory_mib=memory if catalogue.is_plausible(memory, model.product, model.name) else None,
            strategy="mps" if record.get("mode") == "mps" else None,
        ),
        # The JSON form leaves out what is false.
        is_healthy=record.get("health") is True,
        shares=count,
        memory=memory,
        cores=values.number(record.get("devcore")) or ALL_CORES,
    )


def _id(value: object) -> str:
    return "".join(re.findall(r"[\w.-]", fields.text(value), re.ASCII))[: limits.MAX_NAME]
