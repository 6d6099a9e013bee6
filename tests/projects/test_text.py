"""How a container's output and a pull are shown, and what Ctrl-C removes."""

import pytest
from click.testing import CliRunner

from gpufleet.client import Client
from gpufleet.common.v1.container_pb2 import LogChunk
from gpufleet.common.v1.project_pb2 import Progress, Pull
from gpufleet_cli.commands.run import run
from gpufleet_cli.text.container_output import Printer
from gpufleet_cli.text.progress import Reporter


def test_lines_that_arrive_in_pieces_are_not_mixed(capfdbinary):
    printer = Printer(["a", "bb"])
    for name, data in (("a", b"one "), ("bb", b"\xff\n"), ("a", b"line\nno end")):
        printer.print(LogChunk(container=name, data=data))
    printer.close()
    assert capfdbinary.readouterr().out == b"bb | \xff\na  | one line\na  | no end\n"


def test_a_pull_is_a_few_lines_in_a_log(capfd):
    reporter = Reporter()
    for mib in range(101):
        pull = Pull(image="big", instance="a", done_bytes=mib << 20, total_bytes=100 << 20, done=mib == 100)
        reporter.report(Progress(pull=pull))
    told = [f"Pulling big on a: {mib} of 100 MiB" for mib in (0, 25, 50, 75)]
    assert tuple(capfd.readouterr()) == ("", "\n".join([*told, "Pulled big on a.\n"]))


@pytest.mark.parametrize(
    ("name", "news", "removals"), [([], [], 1), (["job"], [Progress()], 1), (["job"], [], 0)]
)
def test_ctrl_c_spares_a_project_that_may_be_anothers(monkeypatch, tmp_path, name, news, removals):
    def interrupted(*_, **__):
        yield from news
        raise KeyboardInterrupt

    removed = []
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setattr(Client, "run_container", interrupted)
    monkeypatch.setattr(Client, "remove_project", lambda _, project: removed.append(project) or [])
    arguments = ["--state-dir", str(tmp_path), *(f"--name={each}" for each in name), "busybox"]
    assert (CliRunner().invoke(run, arguments).exit_code, len(removed)) == (130, removals)
