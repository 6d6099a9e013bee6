"""Users of an inventory, and their folders on an engine's host."""

import os

from gpufleet.client import Client
from gpufleet.common.v1.user_pb2 import User
from gpufleet_rpc import lifecycle
from tests.support.docker import UIDS


class Person:
    """Calls the blocking client's methods in a thread, with one token."""

    def __init__(self, inventory, token):
        self.inventory, self.token = inventory, token
        self.bearer = (("authorization", f"Bearer {token}"),)

    def __getattr__(self, method):
        def call(*arguments, **options):
            address, state_dir = str(self.inventory.address), self.inventory.state_dir
            with Client(address, token=self.token, state_dir=state_dir) as client:
                result = getattr(client, method)(*arguments, **options)
                return list(result) if hasattr(result, "__next__") else result

        # Many callers would fill the loop's own threads, which the services in it need.
        return lambda *arguments, **options: lifecycle.in_daemon_thread(lambda: call(*arguments, **options))


def admin_of(inventory):
    return Person(inventory, inventory.token)


async def add_user(inventory, name, lifetime=None, **settings):
    _, secret = await admin_of(inventory).create_user(User(name=name, **settings), lifetime=lifetime)
    return Person(inventory, secret)


def make_homes(folder):
    """Returns a folder with a home for alice and one for bob, and root's `private` beside them."""
    homes = folder / "home"
    for name in ("alice", "bob"):
        (homes / name).mkdir(parents=True)
        os.chown(homes / name, UIDS[name], UIDS[name])
    (homes / "private").mkdir()
    (homes / "private/file").write_text("root's secret\n")
    return homes
