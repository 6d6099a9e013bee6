"""The inventory's entry point."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from gpufleet_inventory import api, database
from gpufleet_inventory.access import Access
from gpufleet_inventory.registry import Registry
from gpufleet_inventory.store import Store
from gpufleet_rpc import lifecycle, listening, server
from gpufleet_rpc.addresses import Address


@dataclass(frozen=True)
class Config:
    state_dir: Path
    listen: Address
    database_url: str | None = None
    insecure: bool = False


@asynccontextmanager
async def running(config: Config) -> AsyncIterator[Address]:
    path = database.locate(config.database_url, config.state_dir)
    listening.check(config.listen, insecure=config.insecure)
    with database.opened(path) as engine:
        guard = Access(config.state_dir).guard
        registry = Registry(Store(engine))
        services = api.services(registry)
        async with (
            lifecycle.in_background(registry.follow()),
            server.serving("inventory", services, guard, [config.listen], insecure=config.insecure) as bound,
        ):
            yield bound[0]
