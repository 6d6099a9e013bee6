"""`gpufleet drivers`, which shows the fleet's driver versions and what they can run."""

from typing import TYPE_CHECKING

import click

from gpufleet.errors import FailedPreconditionError
from gpufleet_cli import options
from gpufleet_cli.output import print_json, print_lines, print_message, remark
from gpufleet_cli.text import drivers as text
from gpufleet_drivers.versions import parse_cuda

if TYPE_CHECKING:
    from gpufleet.client import Client

_UNEXPECTED = ("unexpected_driver", "unexpected_gpus")
_NAMES_IN_JSON = 10_000


@click.command()
@click.option(
    "--cuda", type=options.Text(), metavar="VERSION", help="Which hosts run this CUDA, such as 12.8?"
)
@click.option("--image", type=options.Text(), metavar="IMAGE", help="Which hosts meet this image's needs?")
@click.option("--pull", is_flag=True, help="If no host has the image, have one pull it.")
@click.option("--check", is_flag=True, help="Exit 1 if a host is not as its fleet's file expects.")
@options.only_fleet
@options.output
@options.client
def drivers(
    client: "Client", cuda: str | None, image: str | None, pull: bool, check: bool, fleet: str, output: str
) -> None:
    """Show driver drift, or which hosts can run something."""
    if (cuda is not None) + (image is not None) + check > 1:
        raise click.UsageError("Give only one of --cuda, --image and --check.")
    if pull and image is None:
        raise click.UsageError("--pull needs --image.")
    as_json = output == "json"
    sample_size = _NAMES_IN_JSON if as_json else text.NAMES_SHOWN
    if cuda is not None:
        parse_cuda(cuda)
        answer = client.check_cuda(cuda, fleet=fleet, sample_size=sample_size)
        print_message(answer) if as_json else print_lines(text.fits(answer.groups))
    elif image is not None:
        _show_image(client, image, pull, fleet, sample_size, as_json)
    else:
        groups = list(client.list_drivers(fleet=fleet, sample_size=sample_size))
        print_json(groups=groups) if as_json else print_lines(text.drift(groups))
        if check and any(finding.code in _UNEXPECTED for group in groups for finding in group.findings):
            raise FailedPreconditionError("Some hosts are not as their fleet expects.")
        if check and not any(
            stored.expect.ByteSize() for stored in client.list_fleets() if fleet in ("", stored.name)
        ):
            remark("Warning: No fleet file has `expect`, so nothing was checked.")


def _show_image(
    client: "Client", image: str, pull: bool, fleet: str, sample_size: int, as_json: bool
) -> None:
    from gpufleet_compose import credentials

    logins = credentials.for_images([image]) if pull else []
    answer = client.check_image(image, pull=pull, credentials=logins, fleet=fleet, sample_size=sample_size)
    print_message(answer) if as_json else print_lines(text.image(image, answer))
