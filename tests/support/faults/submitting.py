"""Clients that submit and cancel jobs, and note what they were told."""

import asyncio
import functools
import itertools
from dataclasses import dataclass

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.job_pb2 import JobSpec, Process
from gpufleet.inventory.v1 import job_service_pb2 as api
from gpufleet.inventory.v1.job_service_pb2_grpc import JobServiceStub
from tests.support.faults.evidence import SCRIPT

# Gates that jobs wait at. Only a cancel ends a job at the second.
UNTIL_THE_END, FOR_EVER = "until-the-end", "for-ever"
# So that the queue is soon empty once the faults have passed.
_MOST_ACTIVE = 16


@dataclass
class Submitted:
    spec: JobSpec
    # The seconds that each attempt sleeps, or its gate.
    stay: str
    # Of each attempt.
    statuses: tuple[int, ...]
    ids: list[str]
    is_cancelled: bool = False

    @property
    def id(self):
        return self.ids[0].partition(".")[0]


class Submitters:
    def __init__(self, evidence, call):
        self.submitted = []
        self._evidence, self._call = evidence, functools.partial(call, JobServiceStub)
        self._numbers = itertools.count()
        # In turn, so that every seed has them all.
        self._kinds = itertools.cycle(
            [self._single, self._array, self._dependent, self._cancelled, self._two_nodes, self._failing]
        )
        evidence.lock(UNTIL_THE_END, FOR_EVER)

    async def outlast_the_faults(self, chance, host):
        await self._submit(chance, UNTIL_THE_END, (7,), gpu=GpuRequest(spec="1"), instance=host.name)

    async def submit_one(self, chance):
        active = await self._call("ListJobs", api.ListJobsRequest(), chance)
        if len(active.jobs) < _MOST_ACTIVE:
            await next(self._kinds)(chance)

    def finish(self):
        self._evidence.unlock(UNTIL_THE_END)

    async def _single(self, chance):
        await self._submit(chance, gpu=_gpus(chance))

    async def _failing(self, chance):
        statuses = chance.choice([(3,), (4, 0), (5, 6)])
        await self._submit(chance, statuses=statuses, gpu=_gpus(chance), retries=len(statuses) - 1)

    async def _array(self, chance):
        await self._submit(chance, gpu=GpuRequest(spec="1"), array=f"1-3%{chance.randint(1, 2)}")

    async def _two_nodes(self, chance):
        await self._submit(chance, gpu=GpuRequest(spec="1"), nodes=2)

    async def _dependent(self, chance):
        recent = [one.id for one in self.submitted if one.stay != UNTIL_THE_END][-4:]
        await self._submit(chance, gpu=_gpus(chance), after=chance.sample(recent, min(len(recent), 2)))

    async def _cancelled(self, chance):
        shape = chance.choice([{}, {"nodes": 2}, {"array": "1-2%1"}])
        stay = chance.choice([FOR_EVER, FOR_EVER, "0.5"])
        one = await self._submit(chance, stay, gpu=GpuRequest(spec="1"), **shape)
        await asyncio.sleep(chance.choice([0, 1.5]))
        one.is_cancelled = True
        request = api.CancelJobsRequest(ids=[one.id], request_id=f"cancel-{one.id}")
        await self._call("CancelJobs", request, chance)

    async def _submit(self, chance, stay=None, statuses=(0,), **fields):
        stay, name = stay or chance.choice(["0", "0.3", "1"]), f"job-{next(self._numbers)}"
        process = Process(
            command=["sh", "-c", SCRIPT, "job", stay, *map(str, statuses)],
            directory=str(self._evidence.folder),
            environment={"PATH": "/usr/bin:/bin"},
        )
        spec = JobSpec(name=name, process=process, **fields)
        request = api.SubmitJobRequest(spec=spec, owner=chance.choice(["ada", "bob"]), request_id=name)
        ids = [job.id for job in (await self._call("SubmitJob", request, chance)).jobs]
        self.submitted.append(submitted := Submitted(spec, stay, statuses, ids))
        if chance.random() < 0.3:
            again = await self._call("SubmitJob", request, chance)
            assert [job.id for job in again.jobs] == ids, f"a repeat of {name} has made other jobs"
        return submitted


def _gpus(chance):
    return chance.choice([None, GpuRequest(spec="1"), GpuRequest(spec="1"), GpuRequest(spec="2")])
