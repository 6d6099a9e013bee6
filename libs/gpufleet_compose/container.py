"""Translates the service keys that each map to one field of the Engine's create call."""

import json

from gpufleet_compose import units
from gpufleet_compose.commands import words
from gpufleet_compose.context import Context
from gpufleet_compose.links import volumes_from
from gpufleet_compose.networking import extra_hosts
from gpufleet_compose.values import (
    Json,
    Table,
    fields,
    flag,
    integer,
    items,
    matching,
    one_of,
    part,
    shown,
    spelt,
    text_map,
    texts,
    translate,
)
from gpufleet_documents import Node


def _test(node: Node) -> list[str]:
    if not isinstance(node.value, list):
        return ["CMD-SHELL", spelt(node)]
    for first in items(node)[:1]:
        one_of("CMD", "CMD-SHELL", "NONE")(first)
    return words(node)


_HEALTHCHECK: Table = {
    "test": ("Test", _test),
    "interval": ("Interval", units.nanoseconds),
    "timeout": ("Timeout", units.nanoseconds),
    "start_period": ("StartPeriod", units.nanoseconds),
    "start_interval": ("StartInterval", units.nanoseconds),
    "retries": ("Retries", integer()),
}
_LOGGING: Table = {"driver": ("Type", spelt), "options": ("Config", text_map)}


def _healthcheck(node: Node) -> Json:
    given = fields(node, (*_HEALTHCHECK, "disable"))
    is_disabled = "disable" in given and flag(given["disable"])
    return translate(given, _HEALTHCHECK) | ({"Test": ["NONE"]} if is_disabled else {})


def _tmpfs(node: Node) -> dict[str, str]:
    return {target: options for target, _, options in (item.partition(":") for item in texts(node))}


def _capabilities(node: Node) -> list[str]:
    names = {item.upper().removeprefix("CAP_") for item in texts(node)}
    return sorted(name if name == "ALL" else f"CAP_{name}" for name in names)


CONFIG: Table = {
    "command": ("Cmd", words),
    "domainname": ("Domainname", spelt),
    "entrypoint": ("Entrypoint", words),
    "healthcheck": ("Healthcheck", _healthcheck),
    "hostname": ("Hostname", spelt),
    "stdin_open": ("OpenStdin", flag),
    "stop_grace_period": ("StopTimeout", units.seconds),
    "stop_signal": ("StopSignal", spelt),
    "tty": ("Tty", flag),
    "user": ("User", spelt),
    "working_dir": ("WorkingDir", spelt),
}
HOST_CONFIG: Table = {
    "annotations": ("Annotations", text_map),
    "cap_add": ("CapAdd", _capabilities),
    "cap_drop": ("CapDrop", _capabilities),
    "cgroup": ("CgroupnsMode", one_of("host", "private")),
    "cgroup_parent": ("CgroupParent", spelt),
    "device_cgroup_rules": ("DeviceCgroupRules", texts),
    "dns": ("Dns", texts),
    "dns_opt": ("DnsOptions", texts),
    "dns_search": ("DnsSearch", texts),
    "extra_hosts": ("ExtraHosts", extra_hosts),
    "group_add": ("GroupAdd", texts),
    "init": ("Init", flag),
    "ipc": (
        "IpcMode",
        matching(
            r"|host|none|private|shareable|(service|container):.+", "host, private, shareable or service:NAME"
        ),
    ),
    "logging": ("LogConfig", lambda node: translate(fields(node, _LOGGING), _LOGGING)),
    "pid": ("PidMode", matching(r"|host|(service|container):.+", "host or service:NAME")),
    "privileged": ("Privileged", flag),
    "read_only": ("ReadonlyRootfs", flag),
    "runtime": ("Runtime", spelt),
    "storage_opt": ("StorageOpt", text_map),
    "sysctls": ("Sysctls", text_map),
    "tmpfs": ("Tmpfs", _tmpfs),
    "userns_mode": ("UsernsMode", spelt),
    "uts": ("UTSMode", spelt),
    "volumes_from": ("VolumesFrom", volumes_from),
}


def security(node: Node | None, context: Context) -> Json:
    options = list(dict.fromkeys(_security_option(item, context) for item in items(node)))
    if "systempaths=unconfined" not in options:
        return {"SecurityOpt": options} if options else {}
    options.remove("systempaths=unconfined")
    return {"SecurityOpt": options or None, "MaskedPaths": [], "ReadonlyPaths": []}


def _security_option(node: Node, context: Context) -> str:
    option = matching(r"no-new-privileges|[^=:]+[=:].+", "an option such as seccomp=unconfined")(node)
    name, _, value = option.partition("=" if "=" in option else ":")
    if name != "seccomp" or value in ("unconfined", "builtin"):
        return option
    try:
        profile = json.loads(context.read(context.existing_file(part(node, value))))
    except (ValueError, RecursionError):
        raise node.place.error(f"The profile of {shown(node)} is not valid JSON. Fix it.") from None
    return f"seccomp={json.dumps(profile, separators=(',', ':'))}"
