"""`gpufleet run`, which runs a container on the fleet without a Compose file."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import click

from gpufleet.client import Client
from gpufleet.common.v1.container_pb2 import Container
from gpufleet.common.v1.project_pb2 import Project
from gpufleet_cli import options
from gpufleet_cli.output import print_json, print_message, remark
from gpufleet_cli.text.container_output import Printer
from gpufleet_cli.text.progress import Reporter
from gpufleet_cli.text.run_flags import Argument, service_of
from gpufleet_compose import credentials
from gpufleet_rpc.errors import GpufleetError, UnavailableError, printable

_INTERRUPTED = 130
_BROKEN_PIPE = 141
_SHORT_ID = 12


def _repeated(*names: str, metavar: str, what: str) -> Callable[[Any], Any]:
    return click.option(*names, type=Argument(), multiple=True, metavar=metavar, help=what)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("image", type=options.Text())
@click.argument("command", type=Argument(), nargs=-1)
@click.option("--gpu", type=options.Text(), metavar="SPEC", help="Such as 2, H100:4 or all. By default none.")
@_repeated("--gpu-id", metavar="ID", what="This accelerator. Repeat for more.")
@click.option("--host", type=options.InstanceName(), help="Only this instance.")
@click.option("-d", "--detach", is_flag=True, help="Leave it running, until `gpufleet down NAME`.")
@click.option("--name", type=options.Text(), help="By default one that is made up.")
@_repeated("-e", "--env", metavar="NAME[=VALUE]", what="A variable. Without a value, it has yours.")
@_repeated("-v", "--volume", metavar="SOURCE:TARGET[:ro]", what="A path on the host, or a named volume.")
@_repeated("-p", "--publish", metavar="[[IP:]HOST:]PORT", what="A port to publish on the host.")
@click.option("-w", "--workdir", type=options.Text(), metavar="DIR", help="The folder that it starts in.")
@click.option("-u", "--user", type=options.Text(), help="The user that it runs as.")
@click.option("--entrypoint", type=options.Text(), metavar="PROGRAM", help="In place of the image's.")
@click.option("--shm-size", type=options.Text(), metavar="SIZE", help="Of /dev/shm, such as 16g.")
@click.option("--ipc", type=options.Text(), metavar="MODE", help="Such as host.")
@click.option("--network", type=options.Text(), help="Such as host, none or a network of that host.")
@click.option("--pid", type=options.Text(), metavar="MODE", help="Such as host.")
@click.option("--privileged", is_flag=True, help="Give it every capability and device.")
@_repeated("--cap-add", metavar="NAME", what="A capability, such as SYS_PTRACE.")
@_repeated("--device", metavar="PATH", what="A device that is no GPU, such as /dev/fuse.")
@_repeated("--group-add", metavar="GROUP", what="A further group for its user.")
@_repeated("--security-opt", metavar="OPTION", what="Such as seccomp=unconfined.")
@click.option("--pull", type=click.Choice(["missing", "always", "never"]), default="missing", help="When.")
@click.option("--rm", is_flag=True, hidden=True)
@options.owner
@options.output
@options.client
def run(
    client: Client, name: str | None, detach: bool, rm: bool, owner: str, output: str, **flags: Any
) -> None:
    """Run one container, on a host whose GPUs are idle.

    Flags after IMAGE belong to COMMAND. Without -d, the container's output and exit status are this
    command's, and it is removed when it exits or on Ctrl-C.
    """
    if rm and detach:
        raise click.UsageError("With -d, a container stays until `gpufleet down`. Leave out --rm.")
    # Until a host is heard from, a name that the user chose may turn out to be someone else's project.
    is_ours = not name

    def claim() -> None:
        nonlocal is_ours
        is_ours = True

    name = name or f"run-{os.urandom(4).hex()}"
    project = Project(
        name=name, services=[service_of(name, flags)], credentials=credentials.for_images([flags["image"]])
    )
    try:
        status = _follow(client, project, owner, claim, detach=detach, as_json=output == "json")
    except (KeyboardInterrupt, BrokenPipeError) as error:
        status = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else _BROKEN_PIPE
        if is_ours:
            _remove(client, name)
        else:
            remark(f"Warning: no host had answered yet, so nothing was removed. See `gpufleet ps {name}`.")
    raise click.exceptions.Exit(status)


def _follow(
    client: Client,
    project: Project,
    owner: str,
    on_progress: Callable[[], None],
    *,
    detach: bool,
    as_json: bool,
) -> int:
    container: Container | None = None
    status: int | None = None
    with (
        contextlib.closing(Reporter()) as reporter,
        contextlib.closing(Printer()) as printer,
        contextlib.closing(client.run_container(project, owner=owner, detach=detach)) as stream,
    ):
        try:
            for progress in stream:
                on_progress()
                container = progress.step.container if progress.HasField("step") else container
                status = progress.exit_code if progress.HasField("exit_code") else status
                reporter.report(progress)
                if as_json and not detach:
                    print_json(one_line=True, progress=progress)
                elif progress.HasField("log"):
                    printer.print(progress.log)
        except UnavailableError as error:
            if container is None or project.name in str(error):
                raise
            raise UnavailableError(f"{error} {_still_there(project.name)}") from None
    if detach and container:
        _print_started(container, as_json)
    elif status is None:
        raise UnavailableError(f"The container's exit status never came. {_still_there(project.name)}")
    return status or 0


def _print_started(container: Container, as_json: bool) -> None:
    if as_json:
        print_message(container)
    else:
        click.echo(printable(f"{container.name} {container.id[:_SHORT_ID]}"))
        remark(f"It is on {container.instance}. `gpufleet down {container.project}` removes it.")


def _remove(client: Client, name: str) -> None:
    remark(f"Stopping {name}.")
    try:
        list(client.remove_project(name))
    except GpufleetError as error:
        remark(f"Warning: {error} {_still_there(name)}")


def _still_there(name: str) -> str:
    return f"{name} may still run: see `gpufleet logs -f {name}`, or remove it with `gpufleet down {name}`."
