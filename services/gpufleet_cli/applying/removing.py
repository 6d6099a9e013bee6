"""Taking a host out of its fleet, and gpufleet off the host."""

import contextlib
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_cli.applying.work import Outcome, Work
from gpufleet_ssh import grants, routes
from gpufleet_ssh.routes import Login, Route
from gpufleet_ssh.shim_host import ShimHost


async def remove(work: Work, instance: Instance, outcome: Outcome, *, force: bool) -> None:
    """The inventory goes first, as it knows whether the host is busy."""
    await work.roster.remove(instance, force=force)
    route: Route = ()
    try:
        route = _stored_route(work, instance)
        shim = ShimHost(await work.connections.to(route))
        found = await shim.probe(work.keys.tunnel_key)
        is_ours = not found.authority or found.trusts(work.keys.authority_certificate)
        if found.shim_id == instance.shim_id and is_ours:
            await shim.uninstall()
        elif found.setup:
            outcome.warn("The shim there is another by now, or another inventory's, and is left running.")
    except GpufleetError as error:
        outcome.warn(f"Its shim could not be uninstalled, and is trusted no longer. {error}")
    for server in await revoke(work, route, instance.shim_id):
        outcome.warn(f"The line marked gpufleet-tunnel stays in authorized_keys on {server}.")
    outcome.end("removed")


async def revoke(work: Work, route: Route, shim_id: str) -> list[str]:
    """Takes a shim's grant from every server on the route. Returns those where that failed."""
    failed = []
    for index, server in enumerate(route):
        try:
            remote = await work.connections.to(route[: index + 1])
            await grants.set_grant(remote, work.keys.tunnel_key, shim_id, None)
        except GpufleetError:
            failed.append(str(server))
    return failed


async def revoke_earlier(work: Work, before: Instance, now: Instance) -> None:
    """When a host has joined again by another way or as another shim, and before that is authorised."""
    with contextlib.suppress(GpufleetError):
        if before.shim_id != now.shim_id:
            await revoke(work, _stored_route(work, before), before.shim_id)
        elif before.ssh.hops[:-1] != now.ssh.hops[:-1]:
            await revoke(work, _stored_route(work, before)[:-1], before.shim_id)


def _stored_route(work: Work, instance: Instance) -> Route:
    if not instance.ssh.logins:
        raise GpufleetError("How to log in to it is not stored.")
    logins = []
    for stored in instance.ssh.logins:
        identity_file = Path(stored.identity_file) if stored.identity_file else None
        logins.append(Login(stored.alias, stored.port, stored.user, identity_file, work.inline_key))
    return routes.resolve_exactly(*logins)
