"""A blocking, typed client of the inventory."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self, TypeVar

import tenacity

from gpufleet.inventory.v1 import inventory_service_pb2 as _api
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.inventory_service_pb2_grpc import InventoryServiceStub
from gpufleet_rpc import addresses, channels, defaults, errors, request_ids

__all__ = ["Client"]

_Reply = TypeVar("_Reply")


class Client:
    """Talks to one inventory. Failures are raised as the classes of `gpufleet.errors`.

    `server` defaults to $GPUFLEET_SERVER, then 127.0.0.1:7411. `token` defaults to $GPUFLEET_TOKEN,
    then the file admin.token in `state_dir`. `timeout` is in seconds, for each call.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        timeout: float = 15.0,
    ) -> None:
        server = server or os.environ.get("GPUFLEET_SERVER") or defaults.INVENTORY
        address = addresses.parse_address(server, base=Path.cwd())
        self._peer = f"the inventory at {address}"
        self._token = token or os.environ.get("GPUFLEET_TOKEN")
        self._token_file = Path(state_dir or defaults.state_dir()) / defaults.ADMIN_TOKEN
        self._timeout = timeout
        self._resources = ExitStack()
        self._stub = InventoryServiceStub(self._resources.enter_context(channels.connect_blocking(address)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def list_instances(
        self, *, fleet: str = "", vendor: str = "", gpu: str = "", driver: str = ""
    ) -> Iterator[Instance]:
        """Every instance that passes the filters, in order of name."""
        request = _api.ListInstancesRequest(
            page_size=1000, fleet=fleet, vendor=vendor, gpu=gpu, driver=driver
        )
        while True:
            page = self._call(self._stub.ListInstances, request)
            yield from page.instances
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def get_instance(self, name: str) -> Instance:
        """`name` may be an id, here and below."""
        return self._call(self._stub.GetInstance, _api.GetInstanceRequest(name=name)).instance

    def watch_instances(
        self, *, fleet: str = "", vendor: str = "", gpu: str = "", driver: str = "", after_revision: int = 0
    ) -> Iterator[_api.WatchInstancesResponse]:
        """The fleet, and then each change, until the inventory goes away and `UnavailableError` is raised."""
        request = _api.WatchInstancesRequest(
            after_revision=after_revision, fleet=fleet, vendor=vendor, gpu=gpu, driver=driver
        )
        stream = self._stub.WatchInstances(request, metadata=self._metadata(write=False))
        try:
            with channels.explained(self._peer):
                yield from stream
        finally:
            stream.cancel()

    def add_instance(
        self, address: str, *, name: str = "", fleet: str = "", simulated: bool = False, request_id: str = ""
    ) -> Instance:
        """Has the inventory follow the shim at `address`, which need not answer yet."""
        request = _api.AddInstanceRequest(
            address=address,
            name=name,
            fleet=fleet,
            simulated=simulated,
            request_id=request_id or request_ids.new(),
        )
        return self._call(self._stub.AddInstance, request, write=True).instance

    def remove_instance(self, name: str, *, request_id: str = "") -> None:
        request = _api.RemoveInstanceRequest(name=name, request_id=request_id or request_ids.new())
        self._call(self._stub.RemoveInstance, request, write=True)

    def accept_instance_changes(self, name: str, *, request_id: str = "") -> list[str]:
        """Has an instance forget the accelerators that are gone, and returns their ids."""
        request = _api.AcceptInstanceChangesRequest(name=name, request_id=request_id or request_ids.new())
        return list(self._call(self._stub.AcceptInstanceChanges, request, write=True).accelerator_ids)

    def _call(self, method: Callable[..., _Reply], request: object, *, write: bool = False) -> _Reply:
        metadata = self._metadata(write=write)

        def attempt() -> _Reply:
            with channels.explained(self._peer):
                return method(request, timeout=self._timeout, metadata=metadata)

        # Every write carries a request id, so every call is safe to repeat.
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(errors.UnavailableError),
            wait=tenacity.wait_random(0.15, 0.3),
            stop=tenacity.stop_after_attempt(3) | tenacity.stop_after_delay(2),
            reraise=True,
        )
        return retrying(attempt)

    def _metadata(self, *, write: bool) -> tuple[tuple[str, str], ...]:
        # The admin token leaves its file only when it is needed.
        token = (self._token or (self._stored_token() if write else "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise errors.UnauthenticatedError("The token holds characters that no token has.")
        return (*request_ids.metadata(), *([("authorization", f"Bearer {token}")] if token else []))

    def _stored_token(self) -> str:
        try:
            return self._token_file.read_text(errors="replace")
        except OSError:
            return ""
