"""Removes a host from its fleet, and uninstalls its shim."""

import contextlib
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_cli.applying.context import ApplyContext, Outcome
from gpufleet_ssh import grants, routes
from gpufleet_ssh.routes import Login, Route
from gpufleet_ssh.shim_host import ShimHost


async def remove(context: ApplyContext, instance: Instance, outcome: Outcome, *, force: bool) -> None:
    """Removes the instance from the inventory first, since the inventory refuses if the host is busy."""
    await context.fleet_state.remove(instance, force=force)
    route: Route = ()
    try:
        route = _stored_route(context, instance)
        remote = await context.connections.to(route)
        shim = ShimHost(remote)
        found = await shim.probe(context.keys.tunnel_key)
        if found.system_shim_id == instance.shim_id or (instance.ssh.sudo and not found.setup):
            shim = ShimHost(remote, sudo=True)
            found = await shim.probe(context.keys.tunnel_key)
        is_ours = not found.authority or found.trusts(context.keys.authority_certificate)
        if found.shim_id == instance.shim_id and is_ours:
            await shim.uninstall()
        elif found.setup:
            outcome.warn("The shim there is another by now, or another inventory's, and is left running.")
    except GpufleetError as error:
        outcome.warn(f"Its shim could not be uninstalled, and is trusted no longer. {error}")
    for server in await revoke(context, route, instance.shim_id):
        outcome.warn(f"The line marked gpufleet-tunnel stays in authorized_keys on {server}.")
    outcome.end("removed")


async def revoke(context: ApplyContext, route: Route, shim_id: str) -> list[str]:
    """Removes a shim's tunnel key from every server on the route. Returns the servers where that failed."""
    failed = []
    for index, server in enumerate(route):
        try:
            remote = await context.connections.to(route[: index + 1])
            await grants.set_grant(remote, context.keys.tunnel_key, shim_id, None)
        except GpufleetError:
            failed.append(str(server))
    return failed


async def revoke_earlier(context: ApplyContext, before: Instance, now: Instance) -> None:
    """Revokes the old grants of a host that rejoined by another route or with another shim id.

    Call it before authorising the new route.
    """
    with contextlib.suppress(GpufleetError):
        if before.shim_id != now.shim_id:
            await revoke(context, _stored_route(context, before), before.shim_id)
        elif before.ssh.hops[:-1] != now.ssh.hops[:-1]:
            await revoke(context, _stored_route(context, before)[:-1], before.shim_id)


def _stored_route(context: ApplyContext, instance: Instance) -> Route:
    if not instance.ssh.logins:
        raise GpufleetError("How to log in to it is not stored.")
    logins = []
    for stored in instance.ssh.logins:
        identity_file = Path(stored.identity_file) if stored.identity_file else None
        logins.append(Login(stored.alias, stored.port, stored.user, identity_file, context.inline_key))
    return routes.resolve_exactly(*logins)
