import pytest

from gpufleet_rpc import channels
from gpufleet_rpc.addresses import UnixAddress
from gpufleet_sim.nvidia import add_nvidia
from tests.support.containers import Caller
from tests.support.docker import KIND, Podman, private_engine

# Why a test cannot pass with GPUFLEET_TEST_ENGINE=podman, and a part of each such test's name.
NOT_ON_PODMAN = {
    "Podman has no hook and no runtime of NVIDIA's, only CDI": (
        *("a_missing_toolkit", "a_toolkit_that_refuses", "a_jetson", "wsl_gives", "in_their_group[nvidia]"),
        *("other_peoples_containers", "a_run_sees_its_gpus", "fails_to_restart", "a_restart_that_fails"),
    ),
    "Podman ignores Compose's request for GPUs": ("puts_composes_containers_back",),
    "Podman gives no container NET_RAW, which its ping needs": ("test_networks_and_volumes",),
    "Podman gets a new container for a new limit": ("an_update_and_a_recreate", "a_mig_slice"),
    "Podman runs health checks through systemd": ("dependencies_start_in_order",),
    "Podman drops lines of a log that is followed": ("logs_send_many_lines",),
    "Podman lets no container end before its output is read": ("does_not_keep_the_gpu[exit]",),
    "it depends on the form or the words of Docker's answers": (
        *("swap_gpus", "one_letter_is_enough", "cut_short_under_an_earlier_id"),
        *("Minimum memory", "needs Docker 25", "job-app-1 cannot start"),
    ),
}


@pytest.fixture(autouse=True)
def _skip_what_podman_lacks(request):
    for reason, names in NOT_ON_PODMAN.items() if KIND == "podman" else ():
        if any(name in request.node.name for name in names):
            pytest.skip(reason)


@pytest.fixture(scope="session")
def shared_engine():
    with private_engine() as running:
        yield running


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    shared_engine.set_hook()
    shared_engine.clear()


@pytest.fixture
def host(tree, request):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=4)
    # For a shim in a process of its own.
    if KIND == "podman" and "engine" in request.fixturenames:
        Podman.describe_gpus(request.getfixturevalue("engine").url, tree)
    return tree


@pytest.fixture
def start_shim(services, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 0.05)
    monkeypatch.setattr("gpufleet_shim.runtimes.docker.watching.LONGEST_RETRY_SECONDS", 0.1)
    monkeypatch.setattr("gpufleet_shim.projects.restarting.FIRST_PAUSE_SECONDS", 0.1)

    async def start(tree, docker_host, refresh=60):
        Podman.describe_gpus(docker_host, tree)
        running = await services.shim(tree, refresh=refresh, docker_host=docker_host)
        socket = channels.connect(UnixAddress(running.state_dir / "shim.sock"))
        caller = Caller(await running.stack.enter_async_context(socket))
        caller.stop, caller.state_dir = running.stop, running.state_dir
        return caller

    return start


@pytest.fixture
async def shim(start_shim, host, engine):
    return await start_shim(host, engine.url)
