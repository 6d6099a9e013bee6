"""Hosts that join an inventory with a certificate."""

from gpufleet.inventory.v1.inventory_service_pb2 import JoinInstanceRequest
from gpufleet_rpc import keys
from gpufleet_rpc.addresses import parse_address
from gpufleet_rpc.shim_identity import ShimIdentity
from gpufleet_sim.tree import Tree
from tests.support.ports import free_address
from tests.support.services import unreachable


class Host:
    def __init__(self, services, name):
        self.name, self.address, self._services = name, parse_address(free_address()), services
        self.tree = Tree(services.folder / name)
        self.tree.add_host(name)
        self.identity = ShimIdentity(services.folder / f"shim-{name}")

    async def join(self, inventory, **fields):
        pem = keys.certificate_request(keys.load_or_make(self.identity.tls.key), self.identity.shim_id())
        fields = {"address": str(self.address), "name": self.name, "certificate_request": pem} | fields
        reply = await inventory.stub.JoinInstance(JoinInstanceRequest(**fields), metadata=inventory.admin)
        self.identity.complete_join(reply.certificates)
        return reply.instance

    async def start(self, address=None, tls=True):
        self.shim = await self._services.shim(self.tree, address or self.address, refresh=60, tls=tls)


async def when_refused(inventory, name, words):
    return await inventory.when(name, lambda each: unreachable(each) and words in each.status_message)


async def join(inventory, state_dir, address):
    identity = ShimIdentity(state_dir)
    request = keys.certificate_request(keys.load_or_make(identity.tls.key), identity.shim_id())
    joining = JoinInstanceRequest(address=address, name="a", certificate_request=request)
    identity.complete_join(
        (await inventory.stub.JoinInstance(joining, metadata=inventory.admin)).certificates
    )
    return identity
