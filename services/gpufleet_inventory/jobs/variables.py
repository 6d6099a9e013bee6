"""The variables that tell a job's node who it is, and where the others are."""

from collections.abc import Sequence

from gpufleet.common.v1.job_pb2 import JobSpec
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.queue_pb2 import JobRecord, Submission
from gpufleet_inventory.jobs import specs
from gpufleet_inventory.scheduling.job_ids import JobId
from gpufleet_rpc.addresses import TcpAddress, parse_address

_LOOPBACK = "127.0.0.1"


def of_node(
    spec: JobSpec, submission: Submission, job: JobRecord, rank: int, hosts: Sequence[Instance]
) -> dict[str, str]:
    nodes, gpus, addresses = len(job.nodes), len(job.nodes[rank].execution.accelerator_ids), _addresses(hosts)
    variables: dict[str, object] = {
        "GPUFLEET_JOB_ID": job.id,
        "GPUFLEET_ATTEMPT": job.nodes[rank].attempt,
        "GPUFLEET_NODE_RANK": rank,
        "GPUFLEET_NODES": nodes,
        "MASTER_ADDR": addresses[0],
        "PET_MASTER_ADDR": addresses[0],
        "PET_NNODES": nodes,
        "PET_NODE_RANK": rank,
    }
    variables |= {"PET_NPROC_PER_NODE": gpus} if gpus else {}
    variables |= {"GPUFLEET_ARRAY_INDEX": job.array_index} if job.HasField("array_index") else {}
    if spec.dstack_variables:
        variables |= {
            "DSTACK_NODE_RANK": rank,
            "DSTACK_NODES_NUM": nodes,
            "DSTACK_MASTER_NODE_IP": addresses[0],
            "DSTACK_NODES_IPS": "\n".join(addresses),
            "DSTACK_GPUS_PER_NODE": gpus,
            "DSTACK_GPUS_NUM": gpus * nodes,
            "DSTACK_RUN_NAME": submission.name or JobId(job.number),
            "DSTACK_RUN_ID": JobId(job.number),
            "DSTACK_JOB_ID": job.id,
        }
        if directory := spec.process.directory or specs.private_part(spec).directory:
            variables["DSTACK_WORKING_DIR"] = directory
    return {name: str(value) for name, value in variables.items()}


def _addresses(hosts: Sequence[Instance]) -> list[str]:
    """Where the nodes find each other. Shims that are all on the inventory's machine meet on loopback."""
    if len(hosts) == 1 or all(map(_is_here, hosts)):
        return [_LOOPBACK] * len(hosts)
    return list(map(_address_of, hosts))


def _is_here(host: Instance) -> bool:
    return bool(host.address) and len(host.ssh.hops) <= 1 and parse_address(host.address).is_local


def _address_of(host: Instance) -> str:
    """What the inventory dials is the admin's choice among a host's networks."""
    dialled = parse_address(host.address) if host.address else None
    chosen = [dialled.host] if isinstance(dialled, TcpAddress) and not dialled.is_local else []
    return [*chosen, *host.info.addresses, host.info.hostname or host.name][0]
