"""The inventory's store alone, with no server around it."""

from gpufleet_inventory.events.history import History
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Transactions


def open_store(engine):
    transactions = Transactions(engine)
    cache = InstanceCache(*transactions.load())
    return StateStore(transactions, cache, History(transactions, cache))
