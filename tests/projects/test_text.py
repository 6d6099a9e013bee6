"""How a container's output and a pull are shown."""

from gpufleet.common.v1.container_pb2 import LogChunk
from gpufleet.common.v1.project_pb2 import Progress, Pull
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
