"""Adds devices, networks and CDI specs to a simulated root."""

import json
import shutil

from gpufleet_accelerators import cdi
from gpufleet_sim.nvidia import add_nvidia

NODES = "sys/devices/virtual/neuron_device"


OLD, NEW = "/usr/lib64/libcuda.so.550.67", "/usr/lib64/libcuda.so.570.172.08"


def spec_text(devices, paths, kind=cdi.KIND, as_json=False):
    if as_json:
        edits = {"mounts": [{"containerPath": each, "hostPath": each} for each in paths]}
        spec = {"kind": kind, "devices": [{"name": each} for each in devices], "containerEdits": edits}
        return json.dumps(spec, separators=(",", ":"))
    return "\n".join(
        [
            f"---\n# kind: {cdi.KIND}\nkind: {kind}\ndevices:",
            *(f'- name: "{each}"' for each in devices),
            f"containerEdits:\n  hooks:\n  - hookName: createContainer\n  mounts:\n  # - hostPath: {OLD}",
            *(f"  - containerPath: {each}\n    hostPath: {each}" for each in paths),
        ]
    )


def add_network(tree, *interfaces, folder="proc/net"):
    """Each is a name, an address and the length of its prefix."""
    trie, routes = ["Local:"], ["Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask"]
    for name, address, length in interfaces:
        trie.append(f"     |-- {address}\n        /32 host LOCAL")
        mask = (2**32 - 2 ** (32 - length)).to_bytes(4, "big")
        network = bytes(int(part) & bits for part, bits in zip(address.split("."), mask, strict=True))
        if name != "lo":
            routes.append(
                f"{name}\t{network[::-1].hex()}\t00000000\t0001\t0\t0\t0\t{mask[::-1].hex()}\t0\t0\t0"
            )
    tree.write(f"{folder}/fib_trie", "\n".join([*trie, "     |-- 10.0.0.255\n        /32 link BROADCAST"]))
    tree.write(f"{folder}/route", "\n".join(routes))


def add_gpu(tree, address, device, driver="xe"):
    folder = tree.add_pci(address, f"8086:{device}", class_code=0x030000, driver=driver)
    tree.write(f"{folder}/drm/renderD{128 + int(address[5:7], 16)}/dev")
    return folder


def add_neuron(tree, count, device="7264"):
    tree.add_host("ec2")
    tree.write("sys/module/neuron/version", "2.26.10.0")
    for number in range(count):
        tree.add_pci(f"0000:00:1{number}.0", f"1d0f:{device}", class_code=0x088000, driver="neuron-driver")
        tree.write(f"{NODES}/neuron{number}/info/serial_number", f"00000000000000a{number}")
        tree.write(f"{NODES}/neuron{number}/stats/hardware/mem_ecc_uncorrected", 0)


def add_tpu(tree, address, device, group):
    folder = tree.add_pci(address, f"1ae0:{device}", class_code=0xFF0000, driver="vfio-pci")
    tree.link(f"{folder}/iommu_group", f"sys/kernel/iommu_groups/{group}")


def take_out_cards(tree, leaving):
    for folder in ("sys/bus", "sys/devices", "proc/driver"):
        shutil.rmtree(tree.root / folder)
    add_nvidia(tree, count=leaving, driver="570.86.15")
