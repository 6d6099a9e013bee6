"""Runs `apply` for a task file."""

from collections.abc import Iterator

from google.protobuf.json_format import MessageToDict

from gpufleet.client import Client
from gpufleet.common.v1.job_pb2 import JobSpec
from gpufleet_cli import options, submitting
from gpufleet_cli.output import print_json, print_lines, remark
from gpufleet_cli.tasks.task_file import Task
from gpufleet_cli.text import jobs, layout
from gpufleet_offers.lifetimes import in_words


def apply(client: Client, task: Task, *, dry_run: bool, as_json: bool) -> None:
    for warning in task.warnings:
        remark(f"Warning: {warning}")
    if not dry_run:
        submitting.print_queued(submitting.queue(client, task.spec, options.user_name()), as_json=as_json)
        return
    client.submit_job(task.spec, owner=options.user_name(), validate_only=True)
    if as_json:
        print_json(jobs=[])
    else:
        print_lines(_plan(task.spec))
    remark("The fleet can run this. Nothing was queued.")


def _plan(spec: JobSpec) -> Iterator[str]:
    """It shows no variable, since their values may be secrets."""
    image, command, directory = "", list(spec.process.command), spec.process.directory
    for service in spec.container.services:
        config = MessageToDict(service.engine_config)
        command = [*config.get("Entrypoint", ()), *config.get("Cmd", ())]
        image, directory = service.image, config.get("WorkingDir", "")
    return layout.labelled(
        [
            ("Name", spec.name),
            ("Runs as", f"a container of {image}" if image else "a plain process, with your environment"),
            ("Command", jobs.command_line(command)),
            ("Folder", directory),
            ("Needs", jobs.needs(spec)),
            ("Fleet", spec.fleet),
            ("Host", spec.instance),
            ("Time limit", in_words(spec.time_limit) if spec.HasField("time_limit") else ""),
            ("Priority", str(spec.priority or "")),
            ("Retries", str(spec.retries or "")),
        ]
    )
