"""Nothing else takes a test's port while its service is down."""

import socket
import subprocess
import sys

from tests.support import ports
from tests.support.needs import PROJECT

# Both would take the same ports if it were not for their reservations.
TAKE_PORTS = """
import random, sys
from tests.support import ports
random.Random.shuffle = lambda *_: None
print(*(ports.free_port() for _ in range(2 * ports.BLOCK_SIZE)), flush=True)
sys.stdin.read()
"""


def test_processes_get_different_ports_outside_the_ephemeral_range():
    command, pipes = [sys.executable, "-c", TAKE_PORTS], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(command, cwd=PROJECT, **pipes) as one,
        subprocess.Popen(command, cwd=PROJECT, **pipes) as other,
    ):
        taken = {int(port) for process in (one, other) for port in process.stdout.readline().split()}
    assert len(taken) == 4 * ports.BLOCK_SIZE
    assert taken.isdisjoint(ports.ephemeral_ports())


def test_a_port_that_another_program_has_is_passed_over():
    while (busy := ports.free_port() + 1) % ports.BLOCK_SIZE == 0:
        pass
    with socket.create_server(("127.0.0.1", busy)):
        assert ports.free_port() != busy


async def test_services_that_a_test_may_start_again_are_on_such_ports(services, inventory, tree):
    started = [inventory, await services.shim(tree), await services.peer("watch")]
    assert {service.address.port for service in started}.isdisjoint(ports.ephemeral_ports())
