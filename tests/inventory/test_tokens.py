import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gpufleet.inventory.v1 import inventory_service_pb2 as instances
from gpufleet.inventory.v1 import token_service_pb2 as api
from gpufleet.inventory.v1.token_service_pb2_grpc import TokenServiceStub
from gpufleet_rpc.tokens import sha256
from tests.support.services import refused

SECRET = "a-long-random-secret"
BEARER = (("authorization", f"Bearer {SECRET}"),)


async def create(inventory, name="ci", role=api.ROLE_READ, secret=SECRET):
    request = api.CreateTokenRequest(name=name, role=role, secret_sha256=sha256(secret))
    return await TokenServiceStub(inventory.channel).CreateToken(request, metadata=inventory.admin)


async def revoke(inventory, name):
    await TokenServiceStub(inventory.channel).RevokeToken(
        api.RevokeTokenRequest(name=name), metadata=inventory.admin
    )


def read(inventory, metadata):
    return inventory.stub.ListInstances(instances.ListInstancesRequest(), metadata=metadata)


async def test_tokens_and_their_revocation_outlast_a_restart(services, inventory, db):
    await create(inventory, "ops", api.ROLE_ADMIN)
    await create(inventory, "gone", secret="another")
    await revoke(inventory, "gone")
    await inventory.stop()
    inventory = await services.inventory()
    listed = await TokenServiceStub(inventory.channel).ListTokens(api.ListTokensRequest(), metadata=BEARER)
    assert [(each.name, each.secret_sha256) for each in listed.tokens] == [("admin", ""), ("ops", "")]
    async with refused("UNAUTHENTICATED", "revoked"):
        await read(inventory, (("authorization", "Bearer another"),))
    stored = repr(db.contents()).encode()
    assert (sha256(SECRET).encode() in stored, SECRET.encode() in stored) == (True, False)


async def test_a_revoked_token_gets_nothing_more_from_an_open_watch(inventory, tmp_path):
    await create(inventory)
    watch = inventory.stub.WatchInstances(instances.WatchInstancesRequest(), metadata=BEARER)
    await watch.read()
    await revoke(inventory, "ci")
    await inventory.add(f"unix:{tmp_path}/a", "a")
    async with refused("UNAUTHENTICATED", "revoked"):
        await watch.read()


async def test_revoking_the_admin_token_replaces_its_file(inventory):
    await revoke(inventory, "admin")
    async with refused("UNAUTHENTICATED", "revoked"):
        await read(inventory, inventory.admin)
    inventory.admin = (
        ("authorization", f"Bearer {(inventory.state_dir / 'admin.token').read_text().strip()}"),
    )
    assert (await create(inventory)).token.name == "ci"


@pytest.mark.parametrize(
    ("code", "fields"),
    [
        ("ALREADY_EXISTS", {"name": "admin"}),
        ("INVALID_ARGUMENT", {"name": ""}),
        ("INVALID_ARGUMENT", {"role": api.ROLE_UNSPECIFIED}),
        ("INVALID_ARGUMENT", {"secret": ""}),
    ],
)
async def test_a_bad_token_is_not_made(inventory, code, fields):
    async with refused(code):
        await create(inventory, **fields)


async def test_over_tls_every_call_needs_a_token(services):
    inventory = await services.inventory(tls=True)
    health = health_pb2_grpc.HealthStub(inventory.channel)
    reflection = inventory.channel.stream_stream(
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    )
    for call in (read(inventory, ()), health.Check(health_pb2.HealthCheckRequest()), reflection().read()):
        async with refused("UNAUTHENTICATED", "needs a token"):
            await call
    await create(inventory)
    await read(inventory, BEARER)
    assert (await health.Watch(health_pb2.HealthCheckRequest(), metadata=BEARER).read()).status == 1
