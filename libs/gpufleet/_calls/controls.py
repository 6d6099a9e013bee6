"""The client's calls that stop, start and restart projects, and pull their images."""

from collections.abc import Generator, Iterable

from gpufleet._calls.base import Calls, origin, several
from gpufleet._connection import must_be_iterated
from gpufleet.common.v1.project_pb2 import (
    ACTION_RESTART,
    ACTION_START,
    ACTION_STOP,
    Control,
    Progress,
    Project,
)
from gpufleet.inventory.v1 import project_service_pb2 as api
from gpufleet_rpc import request_ids


class ControlCalls(Calls):
    """The part of `Client` that changes no container's settings. Nothing is sent until it is iterated."""

    def stop_project(
        self, name: str, services: Iterable[str] = (), *, grace_seconds: int | None = None
    ) -> Generator[Progress, None, None]:
        """The containers stay, and give their GPUs back."""
        control = Control(project=name, action=ACTION_STOP, grace_seconds=grace_seconds)
        return self._control("stop_project", control, services)

    def start_project(self, name: str, services: Iterable[str] = ()) -> Generator[Progress, None, None]:
        """Each container needs the very GPUs that it was made with."""
        return self._control("start_project", Control(project=name, action=ACTION_START), services)

    def restart_project(
        self,
        name: str,
        services: Iterable[str] = (),
        *,
        grace_seconds: int | None = None,
        request_id: str = "",
    ) -> Generator[Progress, None, None]:
        control = Control(project=name, action=ACTION_RESTART, grace_seconds=grace_seconds)
        control.request_id = request_id or request_ids.new()
        return self._control("restart_project", control, services)

    def pull_images(self, project: Project, services: Iterable[str] = ()) -> Generator[Progress, None, None]:
        """A project with no services stands for those of its containers."""
        request = api.PullImagesRequest(project=project, services=several(services), origin=origin())
        replies = self._connection.stream(request, api.PullImagesResponse)
        return must_be_iterated("pull_images", (reply.progress for reply in replies))

    def _control(
        self, name: str, control: Control, services: Iterable[str]
    ) -> Generator[Progress, None, None]:
        control.services.extend(several(services))
        replies = self._connection.stream(
            api.ControlProjectRequest(control=control), api.ControlProjectResponse
        )
        return must_be_iterated(name, (reply.progress for reply in replies))
