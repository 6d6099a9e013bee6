"""`gpufleet ps`, `logs` and `down`, which inspect and remove deployed projects."""

import contextlib
import functools

import click

from gpufleet.client import Client
from gpufleet_cli import options
from gpufleet_cli.output import print_json, print_lines, remark
from gpufleet_cli.text import containers
from gpufleet_cli.text.changes import Change
from gpufleet_cli.text.container_output import Printer
from gpufleet_rpc.errors import printable

_INTERRUPTED = 130


@click.command()
@click.argument("project", type=options.Text(), default="")
@options.output
@options.client
def ps(client: Client, project: str, output: str) -> None:
    """List the containers that gpufleet runs."""
    listed = list(client.list_containers(project))
    if output == "json":
        print_json(containers=listed)
    elif listed:
        print_lines(containers.table(listed))
    else:
        click.echo(
            f"{project} has no containers." if project else "No containers. Try `gpufleet run --help`."
        )


@click.command()
@click.argument("project", type=options.Text())
@click.argument("services", metavar="[SERVICE]...", type=options.Text(), nargs=-1)
@click.option("-f", "--follow", is_flag=True, help="Go on until the containers stop.")
@click.option(
    "-n", "--tail", type=click.IntRange(0, 2**32 - 1), metavar="N", help="Only each container's last N lines."
)
@options.output
@options.client
def logs(
    client: Client, project: str, services: tuple[str, ...], follow: bool, tail: int | None, output: str
) -> None:
    """Print what a project's containers, or one container, printed."""
    names = [
        container.name
        for container in client.list_containers(project)
        if container.service in services or not services
    ]
    try:
        with contextlib.closing(Printer(names)) as printer:
            for reply in client.stream_logs(project, services, follow=follow, tail=tail):
                if reply.note:
                    remark(f"Warning: {reply.note}")
                elif output == "json":
                    print_json(one_line=True, log=reply.log)
                else:
                    printer.print(reply.log)
    except KeyboardInterrupt:
        raise click.exceptions.Exit(_INTERRUPTED) from None


@click.command()
@click.argument("project", type=options.Text())
@click.option("-v", "--volumes", is_flag=True, help="Delete its volumes too, with their data.")
@click.option("--host", type=options.InstanceName(), default="", help="Only what it has on this instance.")
@options.yes
@options.output
@options.client
def down(client: Client, project: str, volumes: bool, host: str, yes: bool, output: str) -> None:
    """Stop and remove a project's containers. Their GPUs are given back."""
    call = functools.partial(client.remove_project, project, volumes=volumes, instance=host)
    there = f" on {host}" if host else ""
    plan = Change(project, call, f"Remove {project}{there}?", output == "json").execute(yes=yes)
    if output == "json":
        print_json(plan=plan)
    elif plan.instances:
        click.echo(f"{project} is down{there}.")
    else:
        click.echo(
            printable(" ".join([f"No project named {project} is on {host or 'the fleet'}.", *plan.notes]))
        )
