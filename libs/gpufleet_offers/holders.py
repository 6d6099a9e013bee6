"""Describes the holder of an accelerator in words."""

from gpufleet.common.v1 import usage_pb2
from gpufleet.common.v1.usage_pb2 import Holder

_KINDS = {
    usage_pb2.HOLDER_KIND_PROCESS: "process",
    usage_pb2.HOLDER_KIND_POD: "pod",
    usage_pb2.HOLDER_KIND_ALLOCATION: "allocation",
    usage_pb2.HOLDER_KIND_PROJECT: "project",
    usage_pb2.HOLDER_KIND_CONTAINER: "container",
}


def describe(holder: Holder) -> str:
    if holder.unlisted:
        return "an unlisted process, which has taken its memory"
    details = ", ".join(filter(None, (holder.user, f"pid {holder.pid}" if holder.pid else "")))
    return " ".join(filter(None, (_KINDS.get(holder.kind), holder.name, details and f"({details})")))
