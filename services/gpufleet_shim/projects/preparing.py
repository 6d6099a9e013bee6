"""Takes a deploy up to its plan: looks at the host, gets the files and images, and refuses what it must."""

import dataclasses

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.common.v1.user_pb2 import Requester
from gpufleet_rpc.progress import ProgressStream
from gpufleet_shim.projects import availability, binds, planner, taking_over
from gpufleet_shim.projects.plan import Observed, Part, Plan
from gpufleet_shim.projects.tracking import Tracker
from gpufleet_shim.runtimes.containers import ManagedContainer
from gpufleet_shim.runtimes.docker import confinement, engine_config, resources
from gpufleet_shim.runtimes.docker.engine_kind import EngineInfo
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.host_paths import Account
from gpufleet_shim.runtimes.docker.project_images import Found, ProjectImages
from gpufleet_shim.runtimes.docker.runtime import DockerRuntime
from gpufleet_shim.runtimes.docker.spec import Spec
from gpufleet_shim.uploads import store


class Preparation:
    """Prepares one deploy, and changes no container. Call `observe` first, with the project lock."""

    observed: Observed

    def __init__(
        self, host: Host, runtime: DockerRuntime, tracker: Tracker, images: ProjectImages, part: Part
    ) -> None:
        self._host, self._runtime, self._tracker, self._images = host, runtime, tracker, images
        self._asked, self._user_name = part, part.requester.user.name
        # As asked for, with this host's paths in the place of the caller's.
        self._part = part
        self._notes: list[str] = []

    async def observe(self, images: Found | None = None) -> None:
        host, asked = self._host, self._asked
        engine_config.check_engine_knows(asked.project, await host.engine.version())
        takeover = await taking_over.observe(host, asked, self._tracker.survey)
        own = self._tracker.containers(asked.project.name)
        places = await binds.decide(host, asked, own, takeover.containers)
        sent = await host.binds.plan(places.project, asked.user, own)
        project, containers, requester = sent.project, [*own, *takeover.containers], Requester()
        requester.CopyFrom(asked.requester)
        if sent.user:
            requester.user.CopyFrom(sent.user)
        self._part = dataclasses.replace(asked, project=project, requester=requester)
        self._notes = [*places.notes, *sent.notes, *taking_over.notes(asked, takeover, self._tracker.survey)]
        replaced = {container.name for container in takeover.containers}
        other_names = self._tracker.other_names(project.name)
        # The engine starts several programs to answer this, so it is asked only where it matters.
        needs_info = containers or any(
            one.gpus or Spec(one).has_links for one in project.services if one.replicas
        )
        self.observed = Observed(
            info=await self._runtime.info() if needs_info else EngineInfo(),
            containers=containers,
            other_names={name: record for name, record in other_names.items() if name not in replaced},
            images=images or await self._images.local(project, self._user_name),
            missing=await resources.missing(host, project, asked.user, takeover.resources),
            accounts=await self._accounts(own),
            ports=self._tracker.survey.ports,
            takeover=takeover,
            bind_places=places.by_service,
            sent=sent,
        )

    async def preview(self, progress: ProgressStream[Progress]) -> Plan:
        await self._images.preview(self._part.project, self._user_name, self.observed.images, progress)
        for upload in self.observed.sent.wanted:
            progress.send(store.wanted(upload))
        return await self.plan()

    async def fetch(self, progress: ProgressStream[Progress]) -> None:
        """Gets what the host lacks, and then looks at it again."""
        uploads, images = self.observed.sent.wanted, self.observed.images
        if not uploads and None not in images.values():
            return
        # What can be refused now is not left until after a long upload, pull or build.
        await self.plan()
        await self._host.uploads.wait_for(self._user_name, uploads, progress)
        if None in images.values():
            images = await self._images.get(self._part.project, self._user_name, images, progress)
        await self._tracker.refresh(self._part.project.name)
        await self.observe(images)

    async def plan(self) -> Plan:
        host, part, observed = self._host, self._part, self.observed
        if any(service.gpus for service in part.project.services):
            await host.allocator.prepare_to_choose()
        plan = planner.make(host, part, observed)
        await availability.check_devices(host, plan)
        # A job is not refused for a port. It waits for it.
        if part.run or not part.execution:
            await availability.check_ports(host, plan, observed)
        plan.notes += self._notes
        return plan

    async def _accounts(self, own: list[ManagedContainer]) -> dict[str, Account]:
        """Checks a user's host paths, and returns the account of each service that is to run as theirs."""
        project, user = self._part.project, self._part.user
        if not (user and (names := confinement.run_as_account(project, own))):
            return {}
        paths = dict.fromkeys(path for one in project.services for path in confinement.paths_of(one))
        return dict.fromkeys(names, await self._host.paths.check(user, list(paths)))
