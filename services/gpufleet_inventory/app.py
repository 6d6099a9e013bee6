"""The inventory's entry point."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from gpufleet.inventory.v1 import (
    allocation_service_pb2,
    driver_service_pb2,
    event_service_pb2,
    fleet_service_pb2,
    inventory_service_pb2,
    metrics_service_pb2,
    offer_service_pb2,
    project_service_pb2,
    token_service_pb2,
)
from gpufleet_accelerators.addresses import own_addresses
from gpufleet_accelerators.children import Children
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.settings import Settings
from gpufleet_inventory import database
from gpufleet_inventory.access import Access
from gpufleet_inventory.allocations import Allocations
from gpufleet_inventory.api import Inventory
from gpufleet_inventory.authority import DEFAULT_LIFETIME, Authority
from gpufleet_inventory.dialing import Dialer
from gpufleet_inventory.drivers import Drivers
from gpufleet_inventory.events import webhook
from gpufleet_inventory.events.service import Events
from gpufleet_inventory.fleets import Fleets
from gpufleet_inventory.ledger import Ledger
from gpufleet_inventory.metrics import Metrics
from gpufleet_inventory.offers import Offers
from gpufleet_inventory.placing import Placer
from gpufleet_inventory.projects import Projects
from gpufleet_inventory.registry import Registry
from gpufleet_inventory.renewals import Renewals
from gpufleet_inventory.store import Store
from gpufleet_rpc import lifecycle, server
from gpufleet_rpc.addresses import Address, TcpAddress, UnixAddress
from gpufleet_rpc.listening import Listen
from gpufleet_rpc.request_counts import RequestCounts
from gpufleet_rpc.tls import ServerTls


@dataclass(frozen=True)
class Config:
    state_dir: Path
    listen: Listen
    database_url: str | None = None
    # The user's own certificate. Otherwise the inventory's authority makes one.
    own_tls: ServerTls | None = None
    # Names for that one, beside this machine's own.
    tls_names: tuple[str, ...] = ()
    certificate_lifetime: timedelta = DEFAULT_LIFETIME
    # A second way in, without TLS, for services in the same process.
    socket: UnixAddress | None = None
    # Where events are posted. It may hold a secret.
    webhook_url: str | None = field(default=None, repr=False)


@asynccontextmanager
async def running(config: Config) -> AsyncIterator[Address]:
    path = database.locate(config.database_url, config.state_dir)
    has_tls = config.listen.needs_tls()
    with database.opened(path) as engine:
        store = Store(engine)
        ledger = Ledger(store)
        access = Access(config.state_dir, ledger, has_tls=has_tls)
        authority = Authority(config.state_dir, config.certificate_lifetime, _server_names(config))
        dialer = Dialer(authority)
        registry, fleets = Registry(ledger, authority, dialer), Fleets(ledger)
        offers = Offers(ledger.view)
        placer = Placer(ledger.view, offers)
        counts = RequestCounts()
        implementations = {
            inventory_service_pb2: Inventory(ledger, registry, authority, dialer),
            fleet_service_pb2: fleets,
            offer_service_pb2: offers,
            driver_service_pb2: Drivers(ledger.view, dialer),
            allocation_service_pb2: Allocations(ledger, placer, dialer),
            project_service_pb2: Projects(ledger, placer, dialer),
            metrics_service_pb2: Metrics(ledger.view, dialer, counts),
            token_service_pb2: access,
            event_service_pb2: Events(ledger),
        }
        services = {
            service: implementation
            for proto, implementation in implementations.items()
            for service in proto.DESCRIPTOR.services_by_name.values()
        }
        endpoints = {config.listen.address: (config.own_tls or authority.server_tls) if has_tls else None}
        endpoints |= {config.socket: None} if config.socket else {}
        async with (
            webhook.delivering(config.webhook_url, ledger.history, store),
            lifecycle.in_background(registry.follow()),
            lifecycle.in_background(fleets.follow()),
            lifecycle.in_background(Renewals(ledger, authority, dialer).keep_up()),
            server.serving("inventory", services, access.guard, endpoints, counts) as bound,
        ):
            yield bound[0]


def _server_names(config: Config) -> list[str]:
    listening_on = [config.listen.address.host] if isinstance(config.listen.address, TcpAddress) else []
    return [*own_addresses(Machine(Settings(), Children())), *listening_on, *config.tls_names]
