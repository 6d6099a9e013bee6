"""Gives a container its accelerators, each in its vendor's way."""

import posixpath
from collections.abc import Iterable, Sequence

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.project_pb2 import GpuClaim
from gpufleet_accelerators import cdi
from gpufleet_accelerators.runtimes import RUNTIMES
from gpufleet_docker.engine import Json
from gpufleet_drivers.platforms import platform_of
from gpufleet_offers import choosing
from gpufleet_rpc.errors import FailedPreconditionError, quoted
from gpufleet_shim.runtimes.docker import engine_kind, reach
from gpufleet_shim.runtimes.docker.host import Host

_NVIDIA_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
_PODMAN_TAKES_CDI = (5, 4)
_HUGE_PAGES = "/dev/hugepages-1G"
_WSL_LIBRARIES = "/usr/lib/wsl/lib"
_AMD_WSL_LIBRARIES = (f"{_WSL_LIBRARIES}/libdxcore.so", "/opt/rocm/lib/librocdxg.so")


class Access:
    """Adds to the body of one container-create call."""

    def __init__(self, host: Host, engine_info: Json, body: Json, image_config: Json) -> None:
        self._host, self._files, self._info = host, host.files(), engine_info
        self._body, self._host_config = body, body["HostConfig"]
        self._given = reach.variables(image_config) | reach.variables(body)
        self._podman = engine_kind.podman_version(engine_info)
        self._is_wsl = self._files.exists(reach.WSL_NODE)
        # The engine knows of every device that the container has, so an update cannot take one away.
        self.survives_update = True
        self.needs_nvidia_hook = self.uses_cdi = False
        # What is wrong with the CDI spec that it would have used, and the fix.
        self.stale_spec = ""
        # Why a new container could not start. One that runs already is not concerned.
        self.refusal = ""

    def grant(self, claims: Sequence[GpuClaim], granted: Sequence[Sequence[Accelerator]]) -> None:
        self._hide_all()
        for claim in claims:
            for accelerator in choosing.open_to_all(self._host.allocator.accelerators, claim.request):
                self._add_nodes(accelerator.device_nodes)
        everything = list({gpu.id: gpu for gpus in granted for gpu in gpus}.values())
        if nvidia := [accelerator for accelerator in everything if accelerator.vendor == "nvidia"]:
            self._nvidia(nvidia, claims)
        others = [accelerator for accelerator in everything if accelerator.vendor != "nvidia"]
        if others and self._is_wsl:
            self._wsl(others)
            return
        for accelerator in others:
            self._kernel_device(accelerator)
        if gaudis := list(filter(reach.is_gaudi, others)):
            self._gaudi(gaudis)

    def _hide_all(self) -> None:
        """A vendor's runtime may be the engine's default, and then an image's variable would decide."""
        has_gaudi = any(map(reach.is_gaudi, self._host.allocator.accelerators))
        for vendor, (_, variable) in RUNTIMES.items():
            if vendor == "nvidia" or variable in self._given or (vendor == "intel" and has_gaudi):
                self._set(variable, "void")

    def _nvidia(self, gpus: list[Accelerator], claims: Sequence[GpuClaim]) -> None:
        ids = ["all"] if self._is_wsl else [gpu.id for gpu in gpus]
        options = {name: value for claim in claims for name, value in claim.options.items()}
        capabilities = list(
            dict.fromkeys([*(capability for claim in claims for capability in claim.capabilities), "gpu"])
        )
        self.uses_cdi = not options and self._has_cdi_for(ids)
        if self.uses_cdi:
            self._append("DeviceRequests", {"Driver": "cdi", "DeviceIDs": _cdi_names(ids)})
        elif self._podman:
            self.refusal = (
                f"This host runs Podman, which gives NVIDIA's GPUs only by CDI. {self._cdi_advice(options)}"
            )
        elif any(platform_of(gpu, self._host.allocator.info).is_jetson for gpu in gpus):
            self._nvidia_runtime(ids, capabilities)
        else:
            request: Json = {"Driver": "nvidia", "Capabilities": [capabilities], "Options": options}
            self._append("DeviceRequests", request | ({"Count": -1} if self._is_wsl else {"DeviceIDs": ids}))
            self._set("NVIDIA_VISIBLE_DEVICES", ",".join(ids))
            self.needs_nvidia_hook = True
            # Which nodes a MIG slice needs is the toolkit's secret.
            self.survives_update = not any(gpu.parent_id for gpu in gpus)
            nodes = [*(node for gpu in gpus for node in gpu.device_nodes), *_NVIDIA_NODES, reach.WSL_NODE]
            self._add_nodes(node for node in nodes if self._host.is_device(node))

    def _has_cdi_for(self, ids: list[str]) -> bool:
        """Engines from 25 name their folders of specs. From 28.2 they list the devices too, stale or not."""
        machine = self._host.machine()
        of_podman = cdi.SPEC_FOLDERS if self._podman >= _PODMAN_TAKES_CDI else ()
        specs = cdi.specs_by_device(machine, self._info.get("CDISpecDirs") or of_podman)
        own = {device_id: specs.get(device_id, []) for device_id in ids}
        if problem := next(cdi.stale(machine, own, self._host.allocator.info.drivers), None):
            self.stale_spec = f"{problem.message} {problem.fix}"
            return False
        if listed := self._info.get("DiscoveredDevices"):
            return set(_cdi_names(ids)) <= {entry.get("ID") for entry in listed}
        return all(len(named) == 1 for named in own.values())

    def _cdi_advice(self, options: dict[str, str]) -> str:
        if self._podman < _PODMAN_TAKES_CDI:
            return "Before version 5.4 its Docker API ignores that. Upgrade Podman there."
        if options:
            return "That takes no `options`, so leave them out."
        return self.stale_spec or "Run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` there."

    def _nvidia_runtime(self, ids: list[str], capabilities: list[str]) -> None:
        """On a Jetson the hook refuses to be called by the engine, and a GPU may have no UUID."""
        runtime = self._host_config["Runtime"] = self._host_config.get("Runtime") or "nvidia"
        if not runtime.startswith("nvidia"):
            self.refusal = f"On a Jetson that takes the runtime `nvidia`, and it asks for {quoted(runtime)}."
        elif runtime not in (self._info.get("Runtimes") or ()):
            self.refusal = (
                f"On a Jetson that takes the runtime `{runtime}`, which Docker lacks. Run "
                "`sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker`."
            )
        has_all = len(ids) == sum(
            accelerator.vendor == "nvidia" for accelerator in self._host.allocator.accelerators
        )
        self._set("NVIDIA_VISIBLE_DEVICES", "all" if has_all else ",".join(ids))
        if of_driver := [capability for capability in capabilities if capability not in ("gpu", "nvidia")]:
            self._set("NVIDIA_DRIVER_CAPABILITIES", ",".join(of_driver))

    def _kernel_device(self, accelerator: Accelerator) -> None:
        nodes = list(accelerator.device_nodes)
        if not nodes:
            raise FailedPreconditionError(f"{accelerator.id} has no device node that a container could get.")
        if accelerator.vendor == "amd":
            nodes.append("/dev/kfd")
        elif accelerator.vendor == "tenstorrent":
            self._mount(_HUGE_PAGES, _HUGE_PAGES, "rw")
        elif accelerator.vendor == "google":
            nodes += ["/dev/vfio/vfio"] if nodes[0].startswith("/dev/vfio/") else []
            self._set("PJRT_DEVICE", self._given.get("PJRT_DEVICE", "TPU"))
        self._add_nodes(nodes)

    def _gaudi(self, gaudis: list[Accelerator]) -> None:
        self._set("HABANA_VISIBLE_DEVICES", ",".join(str(gpu.index) for gpu in gaudis))
        if all(gpu.HasField("module_id") for gpu in gaudis):
            self._set("HABANA_VISIBLE_MODULES", ",".join(map(str, sorted(gpu.module_id for gpu in gaudis))))
        added = {
            capability.upper().removeprefix("CAP_") for capability in self._host_config.get("CapAdd") or ()
        }
        if added.isdisjoint({"SYS_NICE", "ALL"}):
            self._append("CapAdd", "CAP_SYS_NICE")
        if "habana" in (self._info.get("Runtimes") or ()) and not self._host_config.get("Runtime"):
            self._host_config["Runtime"] = "habana"

    def _wsl(self, gpus: list[Accelerator]) -> None:
        self._add_nodes([reach.WSL_NODE])
        self._mount("/usr/lib/wsl", "/usr/lib/wsl", "ro")
        self._set(
            "LD_LIBRARY_PATH", ":".join(filter(None, [self._given.get("LD_LIBRARY_PATH"), _WSL_LIBRARIES]))
        )
        if any(gpu.vendor == "amd" for gpu in gpus):
            self._set("HSA_ENABLE_DXG_DETECTION", "1")
            for library in _AMD_WSL_LIBRARIES:
                self._mount(library, f"/usr/lib/{library.rpartition('/')[2]}", "ro")

    def _add_nodes(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            group = self._host.node_group(node)
            if group is None:
                raise FailedPreconditionError(f"This host has no {node}. See `gpufleet doctor`.")
            if all(
                device.get("PathInContainer") != node for device in self._host_config.get("Devices") or ()
            ):
                # A captured root has plain files for nodes. Whether the real one is there, the engine tells.
                outside = self._host.for_engine(node) if self._host.is_device(node) else node
                self._append(
                    "Devices", {"PathOnHost": outside, "PathInContainer": node, "CgroupPermissions": "rwm"}
                )
            if group:
                self._append("GroupAdd", str(group))

    def _mount(self, source: str, target: str, mode: str) -> None:
        if self._files.exists(source) and target not in mount_targets(self._host_config):
            self._append("Binds", f"{self._host.for_engine(source)}:{target}:{mode}")

    def _append(self, key: str, value: object) -> None:
        values = self._host_config.get(key) or []
        self._host_config[key] = values if value in values else [*values, value]

    def _set(self, name: str, value: str) -> None:
        others = [variable for variable in self._body.get("Env") or () if variable.partition("=")[0] != name]
        self._body["Env"] = [*others, f"{name}={value}"]


def _cdi_names(ids: list[str]) -> list[str]:
    return [f"{cdi.KIND}={device_id}" for device_id in ids]


def no_toolkit(container: str, evidence: str, stale_spec: str = "") -> FailedPreconditionError:
    advice = (
        stale_spec or "See that the NVIDIA Container Toolkit is installed on this host, and restart Docker."
    )
    return FailedPreconditionError(f"Docker cannot give {container} its GPUs. {advice} {evidence}")


def mount_targets(host_config: Json) -> list[str]:
    binds = [bind.split(":")[:2][-1] for bind in host_config.get("Binds") or ()]
    mounts = [mount.get("Target", "") for mount in host_config.get("Mounts") or ()]
    targets = (*binds, *mounts, *(host_config.get("Tmpfs") or ()))
    return [posixpath.normpath("/" + target.lstrip("/")).rstrip("/") for target in targets]


def check_recorded(body: Json, inspected: Json) -> None:
    """An engine ignores what it does not know, and would start the container without its GPUs."""
    if engine_kind.is_podmans(inspected):
        # It shows no request, and names a node by the first that has the same numbers.
        requests = body["HostConfig"].get("DeviceRequests") or ()
        if any(request.get("Driver") != "cdi" for request in requests):
            raise FailedPreconditionError(
                "This host runs Podman, which ignores a request for devices unless its driver is `cdi`, so "
                "nothing was started. Name the devices by CDI or by their paths."
            )
        return

    def devices(host_config: Json) -> list[object]:
        requests = host_config.get("DeviceRequests") or ()
        return [
            *(
                (request.get("Driver") or "", request.get("Count") or 0, request.get("DeviceIDs") or [])
                for request in requests
            ),
            *(device.get("PathOnHost") for device in host_config.get("Devices") or ()),
        ]

    if devices(body["HostConfig"]) != devices(inspected["HostConfig"]):
        raise FailedPreconditionError(
            "Docker did not record the devices that were asked for, so nothing was started. Upgrade Docker "
            "on this host, or see whether a proxy in front of it changes requests."
        )
