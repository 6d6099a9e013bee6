"""`gpufleet backup` and `restore`, which save and restore an inventory's state.

They run beside the inventory, as private keys never cross its API.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpufleet.errors import FailedPreconditionError
from gpufleet_cli import options
from gpufleet_cli.output import print_lines, print_plain, remark
from gpufleet_cli.text import words
from gpufleet_rpc.errors import printable

if TYPE_CHECKING:
    from gpufleet_inventory.app import backups


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@options.database
@options.state_dir
@options.output
def backup(file: Path, force: bool, database: str | None, state_dir: Path, output: str) -> None:
    """Save the inventory's database and keys. FILE may be -, for standard output.

    The inventory may be serving. Keep the file secret: it holds the admin token and the authority's key.
    """
    from gpufleet_inventory.app import backups

    path = _path(file)
    if path is None and (output == "json" or sys.stdout.isatty()):
        raise click.UsageError("With -, standard output holds only the backup. Send it to a file or a pipe.")
    if path and path.exists() and not (force and path.is_file()):
        raise FailedPreconditionError(
            f"{path} exists. Choose another name, or pass --force to replace a file."
        )
    summary = backups.back_up(database, state_dir, path)
    sentence = f"Backed up {_contents(summary)} from {summary.database}. Keep the backup secret."
    if path:
        _report(summary, sentence, output)
    else:
        remark(sentence)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@click.option("--force", is_flag=True, help="Replace the fleet that is there. A backup of it is made first.")
@options.database
@options.state_dir
@options.output
def restore(file: Path, force: bool, database: str | None, state_dir: Path, output: str) -> None:
    """Put a backup's database and keys back. FILE may be -, for standard input.

    The database may be of either kind. An inventory that is serving takes it up by itself.
    """
    from gpufleet_inventory.app import backups

    summary = backups.restore(database, state_dir, _path(file), force=force)
    kept = f" What was there is kept in {' and '.join(map(str, summary.kept))}." if summary.kept else ""
    _report(summary, f"Restored {_contents(summary)} to {summary.database}.{kept}", output)


def _path(file: Path) -> Path | None:
    return None if str(file) == "-" else file


def _contents(summary: "backups.Summary") -> str:
    return (
        f"{words.plural(summary.instances, 'instance')}, {words.plural(summary.events, 'event')} and the keys"
    )


def _report(summary: "backups.Summary", sentence: str, output: str) -> None:
    if output == "json":
        counts = {"instance_count": summary.instances, "event_count": summary.events}
        print_plain({"database": summary.database, **counts, "kept_files": list(map(str, summary.kept))})
    else:
        print_lines([printable(sentence)])
