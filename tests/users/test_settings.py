"""Each setting that a user is refused: by `run`, by a Compose file, and as a raw `engine_config`."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpufleet_compose
from gpufleet import errors
from gpufleet.common.v1.project_pb2 import EngineResource
from gpufleet.common.v1.user_pb2 import Requester, User
from gpufleet_docker import user_settings
from gpufleet_rpc import channels
from gpufleet_rpc.addresses import UnixAddress
from tests.support.containers import Caller, project, service
from tests.support.projects import compose
from tests.support.services import refused

pytestmark = pytest.mark.xdist_group("user-settings")

# As it is named in the refusal, the flags of `run` if it has any, and the keys of a Compose file.
SETTINGS = [
    ("privileged", "--privileged", "privileged: true"),
    ("cap_add: SYS_ADMIN", "--cap-add cap_sys_admin", "cap_add: [SYS_ADMIN]"),
    ("ipc: host", "--ipc host", "ipc: host"),
    ("ipc: container:x", "--ipc container:x", "ipc: 'container:x'"),
    ("pid: host", "--pid host", "pid: host"),
    ("pid: container:x", "--pid container:x", "pid: 'container:x'"),
    ("network_mode: host", "--network host", "network_mode: host"),
    ("network_mode: container:x", "--network container:x", "network_mode: 'container:x'"),
    ("devices: /dev/sda", "--device /dev/sda", "devices: [/dev/sda]"),
    (
        "security_opt: seccomp=unconfined",
        "--security-opt seccomp:unconfined",
        "security_opt: [seccomp=unconfined]",
    ),
    (
        "no-new-privileges: false",
        "--security-opt no-new-privileges=false",
        "security_opt: ['no-new-privileges:false']",
    ),
    ("ports: 80", "-p 80:80", "ports: ['127.0.0.1:80:80']"),
    ("ports: 1020-1030", "-p 1020-1030:80", "ports: ['1020-1030:80']"),
    ("mount option: rshared", "-v /a:/a:rshared", "volumes: ['/a:/a:rshared']"),
    ("mount option: Z", "-v /a:/a:Z", "volumes: ['/a:/a:Z']"),
    ("security_opt: systempaths=unconfined", "", "security_opt: [systempaths=unconfined]"),
    ("uts: host", "", "uts: host"),
    ("userns_mode: host", "", "userns_mode: host"),
    ("cgroup: host", "", "cgroup: host"),
    ("cgroup_parent: /", "", "cgroup_parent: /"),
    ("devices: example.com/disk=all", "", "devices: [example.com/disk=all]"),
    ("device_cgroup_rules: b 8:* rw", "", "device_cgroup_rules: ['b 8:* rw']"),
    ("sysctls: kernel.shmmax", "", "sysctls: {kernel.shmmax: 1}"),
    ("runtime: kata", "", "runtime: kata"),
    ("annotations: cdi.k8s.io/x", "", "annotations: {cdi.k8s.io/x: y}"),
    ("storage_opt: size", "", "storage_opt: {size: 1G}"),
    ("logging: syslog", "", "logging: {driver: syslog}"),
    ("oom_kill_disable", "", "oom_kill_disable: true"),
    ("oom_score_adj", "", "oom_score_adj: -1000"),
    ("cpu_rt_period", "", "cpu_rt_period: 1000"),
    ("cpu_rt_runtime", "", "cpu_rt_runtime: 1000"),
    ("ulimits: rtprio", "", "ulimits: {rtprio: 99}"),
    ("stop_grace_period", "", "stop_grace_period: 100h"),
    ("watch_only", "", "x-gpu-watch: true"),
    ("external_links: db", "", "external_links: [db]"),
    ("mac_address: 02:00:00:00:00:01", "", "mac_address: '02:00:00:00:00:01'"),
    ("tmpfs option: rbind", "", "tmpfs: ['/a:rbind']"),
    ("driver_opts", "", "volumes: ['v:/v']\nvolumes: {v: {driver_opts: {o: bind, type: none, device: /}}}"),
    ("driver: sshfs", "", "volumes: ['v:/v']\nvolumes: {v: {driver: sshfs}}"),
    ("driver: macvlan", "", "networks: [n]\nnetworks: {n: {driver: macvlan}}"),
    ("driver_opts", "", "networks: [n]\nnetworks: {n: {driver_opts: {parent: eth0}}}"),
    ("ipam", "", "networks: [n]\nnetworks: {n: {ipam: {config: [{subnet: 10.0.0.0/8}]}}}"),
    ("network_mode: host", "", "networks: [n]\nnetworks: {n: {external: true, name: host}}"),
]
# What only a program can send. The engine would take each of these keys, whatever its case.
RAW = [
    ("ulimits: RTPRIO", {"HostConfig": {"Ulimits": [{"Name": "RTPRIO", "Soft": 9, "Hard": 9}]}}),
    ('"privileged"', {"HostConfig": {"privileged": True}}),
    ('"hostconfig"', {"hostconfig": {"Privileged": True}}),
    ('"hostconfig"', {"hostconfig": None}),
    ('"Privileged"', {"Privileged": True}),
    ('"user"', {"user": ""}),
    ('"Bind\u017f"', {"HostConfig": {"Bind\u017f": ["/:/host"]}}),
    ('"Capabilities"', {"HostConfig": {"Capabilities": ["CAP_SYS_ADMIN"]}}),
    ('"Links"', {"HostConfig": {"Links": ["other"]}}),
    ("volumes_from: other", {"HostConfig": {"VolumesFrom": ["other"]}}),
    ("driver: sshfs", {"HostConfig": {"VolumeDriver": "sshfs"}}),
    ("security_opt: systempaths=unconfined", {"HostConfig": {"ReadonlyPaths": []}}),
    ("devices", {"HostConfig": {"DeviceRequests": [{"Count": -1, "Capabilities": [["gpu"]]}]}}),
    ("ports: +80", {"HostConfig": {"PortBindings": {"80/tcp": [{"HostPort": "+80"}]}}}),
    ('"hostport"', {"HostConfig": {"PortBindings": {"80/tcp": [{"hostport": "80"}]}}}),
    ('"type"', {"HostConfig": {"Mounts": [{"type": "bind", "Source": "/", "Target": "/host"}]}}),
    ("mount type: image", {"HostConfig": {"Mounts": [{"Type": "image"}]}}),
    (
        "driver_opts",
        {"HostConfig": {"Mounts": [{"VolumeOptions": {"DriverConfig": {"Options": {"o": "bind"}}}}]}},
    ),
    (
        "labels: gpufleet.user",
        {"HostConfig": {"Mounts": [{"VolumeOptions": {"Labels": {"gpufleet.user": "b"}}}]}},
    ),
    ('"NetworkID"', {"NetworkingConfig": {"EndpointsConfig": {"bridge": {"NetworkID": "0a"}}}}),
]


def file_with(keys):
    own, _, top_level = keys.partition("\n")
    return compose(x=own) + top_level


@pytest.fixture
async def refuses(fleet, alice):
    """Checks that the inventory and the shim each refuse a project, through both of their methods."""
    await fleet.host("a")
    requester = Requester(user=User(name="alice"))
    async with channels.connect(UnixAddress(fleet.shims["a"].state_dir / "shim.sock")) as channel:
        shim = Caller(channel)

        async def check(wanted, name):
            for method in (alice.deploy_project, alice.run_container):
                with pytest.raises(errors.PermissionDeniedError) as refusal:
                    await method(wanted)
                assert f"`{name}`" in str(refusal.value)
            for call in (
                shim.apply(wanted, requester=requester),
                shim.run_project(wanted, requester=requester),
            ):
                async with refused("PERMISSION_DENIED", f"`{name}`"):
                    await call

        yield check
    engine = fleet.engines["a"]
    assert (engine.names(), engine.volumes(), engine.networks()) == ([], [], [])


async def test_each_setting_is_refused_by_name(fleet, run, alice, refuses):
    as_alice = {"status": 1, "GPUFLEET_TOKEN": alice.token}
    for name, flags, keys in SETTINGS:
        assert (
            f"`{name}`" in (await run("deploy", "-y", "-f", fleet.file(file_with(keys)), **as_alice)).stderr
        )
        if flags:
            assert f"`{name}`" in (await run("run", *flags.split(), "busybox", **as_alice)).stderr
        await refuses(fleet.project(file_with(keys)), name)
    assert "`shm_size` or `--shm-size`" in (await run("run", "--ipc", "host", "busybox", **as_alice)).stderr


async def test_what_no_file_can_say_is_refused_too(refuses):
    for name, config in RAW:
        await refuses(project(service(host={"NetworkMode": "none"}, config=config)), name)
    volume = EngineResource(name="data")
    volume.engine_config.update({"driveropts": {"o": "bind", "device": "/"}})
    await refuses(project(service(host={"NetworkMode": "none"}), volumes=[volume]), '"driveropts"')


def test_the_grant_that_a_refusal_names_allows_that_and_no_more(tmp_path):
    def load(keys):
        (tmp_path / "compose.yaml").write_text(file_with(keys))
        return gpufleet_compose.load([tmp_path / "compose.yaml"], project_name="p", environment={}).project

    projects, granted = [(name, load(keys)) for name, _, keys in SETTINGS], set()
    for name, wanted in projects:
        with pytest.raises(errors.PermissionDeniedError) as refusal:
            user_settings.check(wanted, User(name="alice"))
        if grant := str(refusal.value).partition("--grant ")[2].removesuffix("`.").strip("'"):
            user, allowed = User(name="alice", grants=[user_settings.grant_of(grant)]), set()
            for other, tried in projects:
                with contextlib.suppress(errors.PermissionDeniedError):
                    user_settings.check(tried, user)
                    allowed.add(other)
            assert allowed == {name}
            granted.add(name.partition(":")[0])
    # Whose a network or a volume is, only a host can tell.
    assert granted == user_settings.GRANTS.keys() - {"network", "volume"}


def test_one_command_grants_all_that_a_project_lacks():
    many = {"Privileged": True, "IpcMode": "host", "PidMode": "host", "CapAdd": ["SYS_NICE", "NET_ADMIN"]}
    wanted = project(service(host=many), service("other", watch_only=True))
    with pytest.raises(errors.PermissionDeniedError, match="and 3 more") as refusal:
        user_settings.check(wanted, User(name="alice"))
    grants = str(refusal.value).removesuffix("`.").split(" --grant ")[1:]
    assert user_settings.check(wanted, User(name="alice", grants=grants)) is None


def test_everyday_settings_are_allowed(tmp_path):
    keys = (
        "shm_size: 16g, mem_limit: 1g, cpus: 2, init: true, read_only: true, restart: always, "
        "privileged: false, ports: ['8080:80', '9000'], ulimits: {memlock: -1}, "
        "tmpfs: ['/t:size=1g,noexec'], "
        "cap_drop: [ALL], security_opt: ['no-new-privileges:true'], logging: {driver: local, "
        "options: {max-size: 1m}}, "
        "healthcheck: {test: 'true'}, labels: {a: b}, dns: 1.1.1.1, extra_hosts: ['a:10.0.0.1'], gpus: all, "
        "volumes: ['v:/v:ro', '/anonymous', '/data:/data'], stop_grace_period: 1m, runtime: nvidia"
    )
    text = compose(x=keys, y="ipc: 'service:x', network_mode: 'service:x'") + "volumes: {v: }"
    (tmp_path / "compose.yaml").write_text(text)
    loaded = gpufleet_compose.load([tmp_path / "compose.yaml"], project_name="p", environment={})
    assert user_settings.check(loaded.project, User(name="alice")) is None


KEYS = st.sampled_from(
    ["HostConfig", "Mounts", "Binds", "Devices", "PortBindings", "Tmpfs", "Type", "HostPort", "x"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(":/,a", max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.dictionaries(KEYS, JSON, max_size=3))
def test_any_settings_are_allowed_or_refused_in_words(host_config):
    try:
        user_settings.check(project(service(host={"NetworkMode": "none"} | host_config)), User(name="a"))
    except (errors.PermissionDeniedError, errors.InvalidArgumentError):
        return
    assert not host_config.keys() & {"HostConfig", "Type", "HostPort", "x"}
    assert not host_config.get("Devices")
