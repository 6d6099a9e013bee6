"""A blocking, typed client of the inventory."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self

from gpufleet import _target
from gpufleet._connection import Connection, Reply, must_be_iterated
from gpufleet._following import Follower
from gpufleet.common.v1.allocation_pb2 import Allocation, GpuRequest
from gpufleet.common.v1.container_pb2 import Container
from gpufleet.common.v1.project_pb2 import Progress, Project, RegistryCredential
from gpufleet.common.v1.readings_pb2 import Readings
from gpufleet.common.v1.user_pb2 import User
from gpufleet.errors import FailedPreconditionError, GpufleetError
from gpufleet.inventory.v1 import allocation_service_pb2 as _allocations
from gpufleet.inventory.v1 import driver_service_pb2 as _drivers
from gpufleet.inventory.v1 import event_service_pb2 as _events
from gpufleet.inventory.v1 import fleet_service_pb2 as _fleets
from gpufleet.inventory.v1 import inventory_service_pb2 as _instances
from gpufleet.inventory.v1 import metrics_service_pb2 as _metrics
from gpufleet.inventory.v1 import offer_service_pb2 as _offers
from gpufleet.inventory.v1 import project_service_pb2 as _projects
from gpufleet.inventory.v1 import token_service_pb2 as _tokens
from gpufleet.inventory.v1 import user_service_pb2 as _users
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_VIEW_UNSPECIFIED, Instance, InstanceView
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster
from gpufleet.inventory.v1.ssh_pb2 import SshHost
from gpufleet_rpc import defaults, request_ids, tokens
from gpufleet_rpc import errors as _errors

__all__ = ["Client"]

_PAGE_SIZE = 1000
# For calls in which the inventory waits for a host or a cluster.
_SLOW_SECONDS = 60.0
_PULL_SECONDS = 3600.0
_NO_TOLERATIONS = "The inventory is too old to tolerate taints. Upgrade it, or leave the tolerations out."


class Client:
    """Talks to one inventory. Failures are raised as the classes of `gpufleet.errors`.

    `server`, `token` and `ca_cert` default to $GPUFLEET_SERVER, $GPUFLEET_TOKEN and $GPUFLEET_CA_CERT, and
    then to what `gpufleet login` has kept, if that is for the same server. Failing that they are
    127.0.0.1:7411, the file admin.token in `state_dir`, and the authority there and the system's. An empty
    `token` means that file. Beyond loopback it uses TLS, unless `insecure` allows a server without.
    `timeout` is in seconds, for each call that is no stream. Threads may share a client.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        ca_cert: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        timeout: float = 15.0,
    ) -> None:
        folder = Path(state_dir or defaults.state_dir())
        self._connection = Connection(_target.find(server, token, folder, ca_cert, insecure), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def list_instances(
        self,
        *,
        fleet: str = "",
        vendor: str = "",
        gpu: str = "",
        driver: str = "",
        view: InstanceView.ValueType = INSTANCE_VIEW_UNSPECIFIED,
    ) -> Iterator[Instance]:
        """Every instance that passes the filters, in order of name. The default view is the full one."""
        request = _instances.ListInstancesRequest(
            fleet=fleet, vendor=vendor, gpu=gpu, driver=driver, view=view
        )
        for page in self._pages(request, _instances.ListInstancesResponse):
            yield from page.instances

    def get_instance(self, name: str) -> Instance:
        """`name` may be an id, here and below."""
        return self._connection.call(
            _instances.GetInstanceRequest(name=name), _instances.GetInstanceResponse
        ).instance

    def watch_instances(
        self,
        *,
        fleet: str = "",
        vendor: str = "",
        gpu: str = "",
        driver: str = "",
        resume_token: str = "",
        view: InstanceView.ValueType = INSTANCE_VIEW_UNSPECIFIED,
    ) -> Generator[_instances.WatchInstancesResponse, None, None]:
        """The fleet, and then each change, until the inventory goes away and `UnavailableError` is raised."""
        request = _instances.WatchInstancesRequest(
            resume_token=resume_token, fleet=fleet, vendor=vendor, gpu=gpu, driver=driver, view=view
        )
        return self._connection.stream(request, _instances.WatchInstancesResponse)

    def follow_instances(
        self,
        *,
        fleet: str = "",
        vendor: str = "",
        gpu: str = "",
        driver: str = "",
        on_disconnect: Callable[[GpufleetError], object] | None = None,
        view: InstanceView.ValueType = INSTANCE_VIEW_UNSPECIFIED,
    ) -> Generator[list[Instance], None, None]:
        """The whole list, now and after each change. Once begun, it outlasts lost connections."""
        filters = {"fleet": fleet, "vendor": vendor, "gpu": gpu, "driver": driver}
        follower = Follower(
            lambda resume_token: self.watch_instances(resume_token=resume_token, view=view, **filters),
            lambda: self.list_instances(view=view, **filters),
        )
        return follower.states(on_disconnect)

    def get_instance_readings(self, name: str) -> Readings:
        """What its accelerators are doing now. `sample_time` is unset until there is a sample: ask again."""
        request = _metrics.GetInstanceReadingsRequest(name=name)
        return self._connection.call(request, _metrics.GetInstanceReadingsResponse).readings

    def get_metrics(self) -> _metrics.GetMetricsResponse:
        return self._connection.call(_metrics.GetMetricsRequest(), _metrics.GetMetricsResponse)

    def add_instance(
        self, address: str, *, name: str = "", fleet: str = "", simulated: bool = False, request_id: str = ""
    ) -> Instance:
        """Has the inventory follow the shim at `address`, which need not answer yet."""
        request = _instances.AddInstanceRequest(address=address, name=name, fleet=fleet, simulated=simulated)
        return self._write(request, _instances.AddInstanceResponse, request_id).instance

    def join_instance(
        self,
        address: str,
        certificate_request: str,
        *,
        name: str = "",
        fleet: str = "",
        instance_id: str = "",
        ssh: SshHost | None = None,
        blocks: int | None = None,
        request_id: str = "",
    ) -> _instances.JoinInstanceResponse:
        """Has the inventory certify a shim's key, and follow that shim over mutual TLS."""
        request = _instances.JoinInstanceRequest(
            address=address,
            certificate_request=certificate_request,
            name=name,
            fleet=fleet,
            instance_id=instance_id,
            ssh=ssh,
            blocks=blocks,
        )
        return self._write(request, _instances.JoinInstanceResponse, request_id)

    def auto_join_instance(
        self,
        address: str,
        certificate_request: str,
        *,
        name: str = "",
        fleet: str = "",
        observe_only: bool = False,
        request_id: str = "",
    ) -> _instances.AutoJoinInstanceResponse:
        """A host's own request to join, or to go on as the instance with its key. A join token will do."""
        request = _instances.AutoJoinInstanceRequest(
            address=address,
            certificate_request=certificate_request,
            name=name,
            fleet=fleet,
            observe_only=observe_only,
        )
        return self._write(request, _instances.AutoJoinInstanceResponse, request_id)

    def get_public_keys(self) -> _instances.GetPublicKeysResponse:
        return self._connection.call(_instances.GetPublicKeysRequest(), _instances.GetPublicKeysResponse)

    def remove_instance(self, name: str, *, force: bool = False, request_id: str = "") -> None:
        request = _instances.RemoveInstanceRequest(name=name, force=force)
        self._write(request, _instances.RemoveInstanceResponse, request_id)

    def accept_instance_changes(self, name: str, *, request_id: str = "") -> list[str]:
        """Has an instance forget the accelerators that are gone, and returns their ids."""
        request = _instances.AcceptInstanceChangesRequest(name=name)
        reply = self._write(request, _instances.AcceptInstanceChangesResponse, request_id, _SLOW_SECONDS)
        return list(reply.accelerator_ids)

    def adopt_instance(self, name: str, *, projects: Iterable[str] = (), force: bool = False) -> list[str]:
        """Has a shim whose identity changed take over what it ran, and returns those projects' names.

        `projects` names work under an id that the inventory has no record of. `force` accepts lost volumes.
        """
        request = _instances.AdoptInstanceRequest(name=name, projects=_several(projects), force=force)
        return list(self._connection.call(request, _instances.AdoptInstanceResponse, _SLOW_SECONDS).projects)

    def list_fleets(self) -> Iterator[_fleets.Fleet]:
        for page in self._pages(_fleets.ListFleetsRequest(), _fleets.ListFleetsResponse):
            yield from page.fleets

    def apply_fleet(
        self,
        name: str,
        *,
        kubernetes: KubernetesCluster | None = None,
        expect: _fleets.Expectation | None = None,
        request_id: str = "",
    ) -> _fleets.Fleet:
        if kubernetes is not None and kubernetes.tolerations:
            listing = self._connection.call(
                _fleets.ListFleetsRequest(page_size=1), _fleets.ListFleetsResponse
            )
            if "tolerations" not in listing.capabilities:
                raise FailedPreconditionError(_NO_TOLERATIONS)
        request = _fleets.ApplyFleetRequest(name=name, kubernetes=kubernetes, expect=expect)
        return self._write(request, _fleets.ApplyFleetResponse, request_id, _SLOW_SECONDS).fleet

    def remove_fleet(self, name: str, *, request_id: str = "") -> None:
        self._write(_fleets.RemoveFleetRequest(name=name), _fleets.RemoveFleetResponse, request_id)

    def list_offers(
        self,
        *,
        gpu: str = "",
        cpu: str = "",
        memory: str = "",
        fleet: str = "",
        driver: str = "",
        cuda: str = "",
        tolerations: Iterable[str] = (),
    ) -> _offers.ListOffersResponse:
        """Every page, as one reply. `tolerations` are Kubernetes node taints, like `sku=gpu:NoSchedule`."""
        request = _offers.ListOffersRequest(
            gpu=gpu, cpu=cpu, memory=memory, fleet=fleet, driver=driver, cuda=cuda
        )
        request.tolerations.extend(_several(tolerations))
        whole = _offers.ListOffersResponse()
        for page in self._pages(request, _offers.ListOffersResponse):
            if page.tolerations != request.tolerations:
                raise FailedPreconditionError(_NO_TOLERATIONS)
            whole.ClearField("tolerations")
            whole.MergeFrom(page)
        whole.ClearField("next_page_token")
        return whole

    def list_drivers(self, *, fleet: str = "", sample_size: int = 0) -> Iterator[_drivers.DriverGroup]:
        """`sample_size` is the most host names in a group, here and below: 20 if 0."""
        request = _drivers.ListDriversRequest(fleet=fleet, sample_size=sample_size)
        for page in self._pages(request, _drivers.ListDriversResponse):
            yield from page.groups

    def check_cuda(self, cuda: str, *, fleet: str = "", sample_size: int = 0) -> _drivers.CheckCudaResponse:
        request = _drivers.CheckCudaRequest(cuda=cuda, fleet=fleet, sample_size=sample_size)
        return self._connection.call(request, _drivers.CheckCudaResponse)

    def check_image(
        self,
        image: str,
        *,
        pull: bool = False,
        credentials: Iterable[RegistryCredential] = (),
        fleet: str = "",
        sample_size: int = 0,
    ) -> _drivers.CheckImageResponse:
        request = _drivers.CheckImageRequest(
            image=image, pull=pull, credentials=credentials, fleet=fleet, sample_size=sample_size
        )
        seconds = _PULL_SECONDS if pull else _SLOW_SECONDS
        return self._connection.call(request, _drivers.CheckImageResponse, seconds)

    def allocate(
        self,
        gpu: str = "",
        *,
        accelerator_ids: Iterable[str] = (),
        instance: str = "",
        fleet: str = "",
        owner: str = "",
        lifetime: timedelta | None = None,
        request_id: str = "",
    ) -> Allocation:
        """Reserves by id, `all`, or a spec such as `H100:2`. A `request_id` makes it repeatable.

        The host that this program runs on is preferred.
        """
        wanted = GpuRequest(
            spec="" if gpu == "all" else gpu, all=gpu == "all", accelerator_ids=_several(accelerator_ids)
        )
        request = _allocations.AllocateRequest(gpu=wanted, instance=instance, fleet=fleet, owner=owner)
        if lifetime is not None:
            request.lifetime.FromTimedelta(lifetime)
        request.origin.CopyFrom(_origin())
        try:
            return self._write(request, _allocations.AllocateResponse, request_id, _SLOW_SECONDS).allocation
        except FailedPreconditionError as error:
            if str(error) != _errors.UNKNOWN_FIELDS:
                raise
        # An inventory of release 0.1.0 prefers no host.
        request.ClearField("origin")
        return self._write(request, _allocations.AllocateResponse, request_id, _SLOW_SECONDS).allocation

    def release(self, allocation_id: str) -> None:
        """It is safe to repeat."""
        self._connection.call(
            _allocations.ReleaseRequest(id=allocation_id), _allocations.ReleaseResponse, _SLOW_SECONDS
        )

    def list_allocations(self) -> Iterator[Allocation]:
        for page in self._pages(_allocations.ListAllocationsRequest(), _allocations.ListAllocationsResponse):
            yield from page.allocations

    def cordon(self, name: str, *, accelerator_id: str = "", reason: str = "", request_id: str = "") -> None:
        """Takes an instance, or just one of its accelerators, out of use."""
        request = _allocations.SetCordonRequest(
            name=name, accelerator_id=accelerator_id, cordoned=True, reason=reason
        )
        self._write(request, _allocations.SetCordonResponse, request_id, _SLOW_SECONDS)

    def uncordon(self, name: str, *, accelerator_id: str = "", request_id: str = "") -> None:
        request = _allocations.SetCordonRequest(name=name, accelerator_id=accelerator_id)
        self._write(request, _allocations.SetCordonResponse, request_id, _SLOW_SECONDS)

    def list_containers(self, project: str = "") -> Iterator[Container]:
        request = _projects.ListContainersRequest(project=project)
        for page in self._pages(request, _projects.ListContainersResponse):
            yield from page.containers

    def deploy_project(
        self, project: Project, *, owner: str = "", validate_only: bool = False, plan_id: str = ""
    ) -> Generator[_projects.DeployProjectResponse, None, None]:
        """The plan, and then the progress. Here and below, nothing is sent until it is iterated."""
        request = _projects.DeployProjectRequest(
            project=project, owner=owner, origin=_origin(), validate_only=validate_only, plan_id=plan_id
        )
        replies = self._connection.stream(request, _projects.DeployProjectResponse)
        return must_be_iterated("deploy_project", replies)

    def run_container(
        self, project: Project, *, owner: str = "", detach: bool = False
    ) -> Generator[Progress, None, None]:
        """`project` has one service with one replica."""
        request = _projects.RunContainerRequest(project=project, owner=owner, origin=_origin(), detach=detach)
        replies = self._connection.stream(request, _projects.RunContainerResponse)
        return must_be_iterated("run_container", (reply.progress for reply in replies))

    def remove_project(
        self,
        name: str,
        *,
        volumes: bool = False,
        instance: str = "",
        validate_only: bool = False,
        plan_id: str = "",
    ) -> Generator[_projects.RemoveProjectResponse, None, None]:
        """With `instance`, it removes only what the project has on that host."""
        request = _projects.RemoveProjectRequest(
            project=name, volumes=volumes, instance=instance, validate_only=validate_only, plan_id=plan_id
        )
        replies = self._connection.stream(request, _projects.RemoveProjectResponse)
        return must_be_iterated("remove_project", replies)

    def stream_logs(
        self, name: str, services: Iterable[str] = (), *, follow: bool = False, tail: int | None = None
    ) -> Generator[_projects.StreamLogsResponse, None, None]:
        """`name` is a project's or a container's."""
        request = _projects.StreamLogsRequest(
            project=name, services=_several(services), follow=follow, tail=tail
        )
        return self._connection.stream(request, _projects.StreamLogsResponse)

    def list_events(
        self, *, instance: str = "", since: datetime | None = None, limit: int | None = None
    ) -> _events.ListEventsResponse:
        """Newest first, as one reply. It has a `next_page_token` if `limit` left some out."""
        request = _events.ListEventsRequest(instance=instance)
        if since is not None:
            request.since_time.FromNanoseconds(int(since.timestamp() * 1e9))
        whole = _events.ListEventsResponse()
        while True:
            wanted = _PAGE_SIZE if limit is None else min(limit - len(whole.events), _PAGE_SIZE)
            request.page_size = max(wanted, 1)
            page = self._connection.call(request, _events.ListEventsResponse)
            whole.events.extend(page.events[:wanted])
            whole.resume_token = whole.resume_token or page.resume_token
            whole.next_page_token = request.page_token = page.next_page_token
            if not page.next_page_token or len(whole.events) == limit:
                return whole

    def watch_events(
        self, *, instance: str = "", resume_token: str = ""
    ) -> Generator[_events.WatchEventsResponse, None, None]:
        """What happens after `resume_token`, or from now, until `UnavailableError` is raised."""
        request = _events.WatchEventsRequest(resume_token=resume_token, instance=instance)
        return self._connection.stream(request, _events.WatchEventsResponse)

    def list_tokens(self) -> Iterator[_tokens.Token]:
        for page in self._pages(_tokens.ListTokensRequest(), _tokens.ListTokensResponse):
            yield from page.tokens

    def create_token(
        self,
        name: str,
        *,
        role: _tokens.Role.ValueType = _tokens.ROLE_READ,
        user: str = "",
        lifetime: timedelta | None = None,
    ) -> tuple[_tokens.Token, str]:
        """Returns the token and its secret, which is made here and never sent. `user` needs `ROLE_USER`."""
        secret = tokens.new_secret()
        request = _tokens.CreateTokenRequest(
            name=name, role=role, user=user, secret_sha256=tokens.sha256(secret)
        )
        if lifetime is not None:
            request.lifetime.FromTimedelta(lifetime)
        return self._write(request, _tokens.CreateTokenResponse, "").token, secret

    def revoke_token(self, name: str, *, request_id: str = "") -> None:
        self._write(_tokens.RevokeTokenRequest(name=name), _tokens.RevokeTokenResponse, request_id)

    def who_am_i(self) -> _users.WhoAmIResponse:
        return self._connection.call(_users.WhoAmIRequest(), _users.WhoAmIResponse)

    def list_users(self) -> _users.ListUsersResponse:
        """Every page, as one reply."""
        whole = _users.ListUsersResponse()
        for page in self._pages(_users.ListUsersRequest(), _users.ListUsersResponse):
            whole.ClearField("defaults")
            whole.MergeFrom(page)
        whole.ClearField("next_page_token")
        return whole

    def create_user(
        self, user: User, *, lifetime: timedelta | None = None
    ) -> tuple[_users.CreateUserResponse, str]:
        """Returns the reply, and the secret of the user's first token, which lasts for `lifetime`."""
        secret = tokens.new_secret()
        request = _users.CreateUserRequest(user=user, secret_sha256=tokens.sha256(secret))
        if lifetime is not None:
            request.lifetime.FromTimedelta(lifetime)
        return self._write(request, _users.CreateUserResponse, ""), secret

    def update_user(
        self, name: str, values: User, fields: Iterable[str], *, append: bool = False, request_id: str = ""
    ) -> User:
        """Replaces these fields with those of `values`, or clears them. With `append`, lists are added to."""
        request = _users.UpdateUserRequest(name=name, user=values, fields=_several(fields), append=append)
        return self._write(request, _users.UpdateUserResponse, request_id).user

    def update_user_defaults(
        self, values: User, fields: Iterable[str], *, append: bool = False, request_id: str = ""
    ) -> User:
        request = _users.UpdateUserDefaultsRequest(defaults=values, fields=_several(fields), append=append)
        return self._write(request, _users.UpdateUserDefaultsResponse, request_id).defaults

    def remove_user(self, name: str, *, request_id: str = "") -> _users.Holdings:
        """Revokes their tokens, and returns what they still have."""
        return self._write(
            _users.RemoveUserRequest(name=name), _users.RemoveUserResponse, request_id
        ).holdings

    def _write(self, request: Any, reply_type: type[Reply], request_id: str, seconds: float = 0) -> Reply:
        request.request_id = request_id or request_ids.new()
        return self._connection.call(request, reply_type, seconds)

    def _pages(self, request: Any, reply_type: type[Reply]) -> Iterator[Reply]:
        request.page_size = _PAGE_SIZE
        while True:
            page: Any = self._connection.call(request, reply_type)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def _several(names: Iterable[str]) -> Iterable[str]:
    """A string passes for an iterable of strings, and GPU "12" must not become GPUs 1 and 2."""
    return [names] if isinstance(names, str) else names


def _origin() -> _projects.Origin:
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return _projects.Origin(
        boot_id=boot_id.read_text().strip() if boot_id.exists() else "", hostname=os.uname().nodename
    )
