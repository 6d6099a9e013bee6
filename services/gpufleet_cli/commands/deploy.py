"""`gpufleet deploy`, which runs a Compose project on the fleet."""

import functools
from pathlib import Path

import click

from gpufleet.client import Client
from gpufleet_cli import options
from gpufleet_cli.output import print_json, print_lines, remark
from gpufleet_cli.text import containers
from gpufleet_cli.text.changes import Change

_PATH = click.Path(path_type=Path)


@click.command()
@click.option(
    "-f",
    "--file",
    "files",
    type=_PATH,
    multiple=True,
    metavar="FILE",
    help="By default compose.yaml. Later ones override earlier ones.",
)
@click.option("-p", "--project-name", type=options.Text(), help="By default the file's, or its folder's.")
@click.option("--profile", "profiles", type=options.Text(), multiple=True, help="A profile to enable.")
@click.option("--env-file", "env_files", type=_PATH, multiple=True, metavar="FILE", help="In place of .env.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@options.yes
@options.owner
@options.output
@options.client
def deploy(
    client: Client,
    files: tuple[Path, ...],
    project_name: str | None,
    profiles: tuple[str, ...],
    env_files: tuple[Path, ...],
    dry_run: bool,
    yes: bool,
    owner: str,
    output: str,
) -> None:
    """Run a Compose project on the fleet, or bring it up to date."""
    import gpufleet_compose
    from gpufleet_compose import credentials

    loaded = gpufleet_compose.load(files, project_name=project_name, profiles=profiles, env_files=env_files)
    for warning in loaded.warnings:
        remark(f"Warning: {warning}")
    project, name = loaded.project, loaded.project.name
    project.credentials.extend(credentials.for_images([service.image for service in project.services]))
    call = functools.partial(client.deploy_project, project, owner=owner)
    plan = Change(name, call, f"Deploy {name}?", output == "json").execute(yes=yes, dry_run=dry_run)
    if output == "json":
        print_json(plan=plan, containers=client.list_containers(name))
    elif not plan.instances:
        click.echo(f"{name} is up to date.")
    elif not dry_run:
        print_lines(["", *containers.table(client.list_containers(name))])
