"""Lists the settings that a user's containers, networks and volumes may have without a grant.

The engine ignores the case of a key, so only an allow list of exact keys is safe.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gpufleet_rpc.errors import InvalidArgumentError, printable

LOWEST_PORT = 1024
MAX_STOP_SECONDS = 600
_OWN_NAMESPACE = r"|private|shareable|none|service:.+"
# All but `nice` and `rtprio`, which can starve the host.
_ULIMITS = r"as|core|cpu|data|fsize|locks|memlock|msgqueue|nofile|nproc|rss|rttime|sigpending|stack"
_BIND_OPTIONS = r"r[ow]|nocopy|r?private|cached|delegated|consistent"
_TMPFS_OPTIONS = r"|r[ow]|(no)?(exec|atime)|no(suid|dev)|(size|mode|uid|gid|nr_inodes)=\w+%?"


class Setting(NamedTuple):
    """Something that a user's work may not have without a grant, if there is one for it."""

    name: str
    value: str = ""

    def __str__(self) -> str:
        return printable(f"`{self.name}: {self.value[:60]}`" if self.value else f"`{self.name[:60]}`")

    @property
    def grant(self) -> str:
        return f"{self.name}={self.value}" if self.value else self.name


# Yields what is refused in a value.
_Rule = Callable[[Any], Iterable[Setting]]


def _typed(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise InvalidArgumentError("A setting has the wrong type for Docker.")
    return value


def capability(name: str) -> str:
    return name.upper().removeprefix("CAP_")


def with_equals(security_option: str) -> str:
    """The engine takes a colon too, in an option that has no equals sign."""
    return security_option if "=" in security_option else security_option.replace(":", "=", 1)


def _free(_value: Any) -> Iterable[Setting]:
    return ()


def _fields(free: str, **rules: _Rule) -> _Rule:
    """An object with the keys in `free`, which may hold anything, and those that have a rule."""
    known: Mapping[str, _Rule] = dict.fromkeys(free.split(), _free) | rules

    def rule(value: Any) -> Iterator[Setting]:
        for key, item in _typed(dict, value).items():
            if key not in known:
                # The quotes keep a key from passing for a grant of the same name.
                yield Setting(f'"{key}"')
            elif item is not None:
                yield from known[key](item)

    return rule


def _items(rule: _Rule) -> _Rule:
    return lambda value: (found for item in _typed(list, value) for found in rule(item))


def _values(rule: _Rule) -> _Rule:
    return lambda value: (found for item in _typed(dict, value).values() if item for found in rule(item))


def _unset(name: str) -> _Rule:
    return lambda value: [Setting(name)] if value else []


def _text(name: str, allowed: str = "") -> _Rule:
    return lambda value: [] if re.fullmatch(allowed, _typed(str, value)) else [Setting(name, value)]


def _keys(name: str) -> _Rule:
    return lambda value: (Setting(name, key) for key in _typed(dict, value))


def _number(name: str, low: float, high: float) -> _Rule:
    return lambda value: [] if low <= _typed(float, value) <= high else [Setting(name)]


def _options(name: str, allowed: str) -> _Rule:
    return lambda value: _items(_text(name, allowed))(_typed(str, value).split(","))


def _labels(value: Any) -> Iterator[Setting]:
    return (Setting("labels", key) for key in _typed(dict, value) if key.startswith("gpufleet."))


def _bind(value: Any) -> Iterable[Setting]:
    options = _typed(str, value).split(":", 2)[2:]
    return _items(_options("mount option", _BIND_OPTIONS))(options)


def _host_port(value: Any) -> Iterator[Setting]:
    found = re.fullmatch(r"0?|([0-9]{1,5})(-[0-9]{1,5})?", _typed(str, value))
    if not found or (found[1] and int(found[1]) < LOWEST_PORT):
        yield Setting("ports", value)


def _network_mode(value: Any) -> Iterator[Setting]:
    """Whose a network is, only its host can tell."""
    if _typed(str, value) == "host" or (":" in value and not value.startswith("service:")):
        yield Setting("network_mode", value)


def _endpoint_options(value: Any) -> Iterable[Setting]:
    """Compose's `interface_name` is one of them."""
    return _unset("driver_opts")(_typed(dict, value).keys() - {"com.docker.network.endpoint.ifname"})


def _endpoints(value: Any) -> Iterator[Setting]:
    endpoint = _fields(
        "Aliases IPAddress IPAMConfig GwPriority",
        DriverOpts=_endpoint_options,
        MacAddress=_text("mac_address"),
        Links=_items(_text("links", "[^:]+(:[^:]+)?")),
    )
    yield from _items(_network_mode)(list(_typed(dict, value)))
    yield from _values(endpoint)(value)


def _system_paths(_value: Any) -> Iterator[Setting]:
    """An empty list is what takes the protection away."""
    yield Setting("security_opt", "systempaths=unconfined")


def _security_option(value: Any) -> Iterator[Setting]:
    name, _, state = with_equals(_typed(str, value)).partition("=")
    if name != "no-new-privileges":
        yield Setting("security_opt", with_equals(value))
    elif state not in ("", "true"):
        yield Setting(name, state)


def _device(value: Any) -> Iterator[Setting]:
    yield from _fields("PathOnHost PathInContainer CgroupPermissions")(value)
    yield Setting("devices", _typed(str, value.get("PathOnHost") or ""))


def _device_request(value: Any) -> Iterable[Setting]:
    """One that names CDI devices can be granted by those names."""
    if _typed(dict, value).keys() == {"Driver", "DeviceIDs"} and value["Driver"] == "cdi":
        return _items(_text("devices"))(value["DeviceIDs"])
    return [Setting("devices")]


_MOUNT = _fields(
    "Source Target ReadOnly Consistency",
    Type=_text("mount type", "bind|volume|tmpfs"),
    BindOptions=_fields(
        "CreateMountpoint ReadOnlyForceRecursive",
        NonRecursive=_unset("bind.recursive"),
        ReadOnlyNonRecursive=_unset("bind.recursive"),
        Propagation=_text("mount option", "|r?private"),
    ),
    VolumeOptions=_fields("NoCopy Subpath", Labels=_labels, DriverConfig=_unset("driver_opts")),
    TmpfsOptions=_fields("SizeBytes Mode"),
)
_HOST_CONFIG = _fields(
    "AutoRemove CapDrop CpuPeriod CpuQuota CpuShares CpusetCpus CpusetMems Dns DnsOptions DnsSearch "
    "ExtraHosts GroupAdd Init Memory MemoryReservation MemorySwap MemorySwappiness NanoCpus PidsLimit "
    "PublishAllPorts ReadonlyRootfs RestartPolicy ShmSize ConsoleSize BlkioWeight BlkioWeightDevice "
    "BlkioDeviceReadBps BlkioDeviceReadIOps BlkioDeviceWriteBps BlkioDeviceWriteIOps",
    Annotations=_keys("annotations"),
    Binds=_items(_bind),
    CapAdd=_items(lambda name: [Setting("cap_add", capability(_typed(str, name)))]),
    CgroupParent=_text("cgroup_parent"),
    CgroupnsMode=_text("cgroup", "|private"),
    CpuRealtimePeriod=_unset("cpu_rt_period"),
    CpuRealtimeRuntime=_unset("cpu_rt_runtime"),
    DeviceCgroupRules=_items(_text("device_cgroup_rules")),
    DeviceRequests=_items(_device_request),
    Devices=_items(_device),
    IpcMode=_text("ipc", _OWN_NAMESPACE),
    LogConfig=_fields("Config", Type=_text("logging", "|json-file|local|none")),
    MaskedPaths=_system_paths,
    Mounts=_items(_MOUNT),
    NetworkMode=_network_mode,
    OomKillDisable=_unset("oom_kill_disable"),
    OomScoreAdj=_number("oom_score_adj", 0, 1000),
    PidMode=_text("pid", "|service:.+"),
    PortBindings=_values(_items(_fields("HostIp", HostPort=_host_port))),
    Privileged=_unset("privileged"),
    ReadonlyPaths=_system_paths,
    Runtime=_text("runtime"),
    SecurityOpt=_items(_security_option),
    StorageOpt=_keys("storage_opt"),
    Sysctls=_keys("sysctls"),
    Tmpfs=_values(_options("tmpfs option", _TMPFS_OPTIONS)),
    UTSMode=_text("uts"),
    Ulimits=_items(_fields("Soft Hard", Name=_text("ulimits", _ULIMITS))),
    UsernsMode=_text("userns_mode"),
    VolumeDriver=_text("driver", "|local"),
    VolumesFrom=_items(_text("volumes_from", "service:[^:]+(:r[ow])?")),
)
CONTAINER = _fields(
    "AttachStderr AttachStdin AttachStdout Cmd Domainname Entrypoint Env ExposedPorts Healthcheck Hostname "
    "NetworkDisabled OpenStdin StdinOnce StopSignal Tty User Volumes WorkingDir",
    HostConfig=_HOST_CONFIG,
    Labels=_labels,
    MacAddress=_text("mac_address"),
    NetworkingConfig=_fields("", EndpointsConfig=_endpoints),
    StopTimeout=_number("stop_grace_period", 0, MAX_STOP_SECONDS),
)
NETWORK = _fields(
    "Attachable EnableIPv4 EnableIPv6 Internal",
    Driver=_text("driver", "|bridge"),
    IPAM=_unset("ipam"),
    Labels=_labels,
    Options=_unset("driver_opts"),
)
VOLUME = _fields("", Driver=_text("driver", "|local"), DriverOpts=_unset("driver_opts"), Labels=_labels)
