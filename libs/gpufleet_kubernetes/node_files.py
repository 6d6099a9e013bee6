"""Reads nodes, pods, slices and claims from the saved output of `kubectl get -o json` or `-o yaml`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import gpufleet_documents
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_kubernetes import dra, fields, nodes, pods, slices
from gpufleet_kubernetes.fields import Object
from gpufleet_rpc.errors import FailedPreconditionError, quoted

MAX_BYTES = 256 * 2**20
MAX_NODES = 50_000
_ADVICE = "Make the file with `kubectl get nodes -o json`."


def read(path: Path) -> list[Instance]:
    """In order of name. Use is known only if the file has pods too. `-` is standard input."""
    path = Path("/dev/stdin") if str(path) == "-" else path
    documents = gpufleet_documents.load_all(path, max_bytes=MAX_BYTES)
    if not documents:
        raise FailedPreconditionError(f"{path} is empty. {_ADVICE}")
    by_kind: dict[str, list[tuple[str, Object]]] = defaultdict(list)
    for number, document in enumerate(documents, 1):
        start = f"{path}, document {number}" if len(documents) > 1 else str(path)
        for place, kind, item in _objects(document, start):
            by_kind[kind].append((place, item))
    if by_kind and "Node" not in by_kind:
        raise FailedPreconditionError(f"{path} holds a {quoted(next(iter(by_kind)))} and no Node. {_ADVICE}")
    if len(by_kind["Node"]) > MAX_NODES:
        raise FailedPreconditionError(f"{path} has more than {MAX_NODES:,} nodes. Split it.")
    claims: dict[str, dict[str, pods.Claim]] = defaultdict(dict)
    for number, (_, pod) in enumerate(by_kind["Pod"]):
        if claim := pods.claim_of(pod):
            claims[claim.node][claim.pod or str(number)] = claim
    by_name, resource_claims = _by_name(by_kind["Node"]), _resource_claims(by_kind)
    published = dra.by_node(
        by_name,
        filter(None, (slices.slice_of(item) for _, item in by_kind["ResourceSlice"])),
        resource_claims,
        "The file lacks the ResourceClaims that its pods name." if resource_claims is None else "",
    )
    return [
        nodes.to_instance(
            node, claims[name].values() if by_kind["Pod"] else None, published=published.get(name)
        )
        for name, node in sorted(by_name.items())
    ]


def _resource_claims(by_kind: dict[str, list[tuple[str, Object]]]) -> list[dra.ResourceClaim] | None:
    """None if the file has none, although its pods name some."""
    if by_kind["ResourceClaim"]:
        return list(filter(None, (dra.claim_of(item) for _, item in by_kind["ResourceClaim"])))
    is_named = any(fields.section(pod, "spec").get("resourceClaims") for _, pod in by_kind["Pod"])
    return None if is_named else []


def _objects(value: object, place: str, implied_kind: str = "") -> Iterator[tuple[str, str, Object]]:
    """The items of a NodeList or PodList do not repeat their kind."""
    if isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _objects(item, f"{place}, item {number}", implied_kind)
        return
    item = fields.section(value)
    kind = fields.text(item.get("kind"))
    if kind.endswith("List") or "items" in item:
        if not isinstance(items := item.get("items") or [], list):
            raise FailedPreconditionError(f"{place}: `items` must be a list. {_ADVICE}")
        yield from _objects(items, place, kind.removesuffix("List"))
    elif kind or "metadata" in item:
        # By its shape first, so that a slip in a kind hides no node and frees no GPU.
        if "allocatable" in fields.section(item, "status"):
            kind = "Node"
        elif "containers" in fields.section(item, "spec"):
            kind = "Pod"
        yield place, kind or implied_kind or "Node", item
    else:
        raise FailedPreconditionError(f"{place}: This is not a Kubernetes object. {_ADVICE}")


def _by_name(found: list[tuple[str, Object]]) -> dict[str, Object]:
    by_name: dict[str, Object] = {}
    for place, node in found:
        if not (name := fields.name_of(node)):
            raise FailedPreconditionError(f"{place}: This Node has no `metadata.name`.")
        if by_name.setdefault(name, node) != node:
            raise FailedPreconditionError(f"{place}: An earlier Node is named {quoted(name)} too. Keep one.")
    return by_name
