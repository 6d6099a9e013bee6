"""Lists accelerators of the vendors that have no probe. The PCI bus says that they are there, and no more."""

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.problem_pb2 import SEVERITY_INFO, Problem
from gpufleet_accelerators import pci, pci_names
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.pci import PciDevice

VENDOR = "other"
# NVIDIA, AMD's GPUs and its CPUs, Intel, Gaudi, Tenstorrent, Google and Amazon.
_HAVE_A_PROBE = {0x10DE, 0x1002, 0x1022, 0x8086, 0x1DA3, 0x1E52, 0x1AE0, 0x1D0F}
# ASPEED, Matrox, and the displays of QEMU, virtio, QXL, VMware, Hyper-V and VirtualBox.
_MAKE_CONSOLES = {0x1A03, 0x102B, 0x1234, 0x1AF4, 0x1B36, 0x15AD, 0x1414, 0x80EE}
# A co-processor, a 3D controller, and "other display". Plain VGA is mostly a console.
_COMPUTE_CLASSES = {0x0B40, 0x0302, 0x0380}
# Moore Threads and Innosilicon, whose cards are plain VGA, and Coral, whose class says nothing.
_MAKE_ONLY_ACCELERATORS = {0x1ED5, 0x1EC8, 0x1AC1}
# Kunpeng processors have engines for compression that call themselves accelerators.
_BUILT_INTO_A_CPU = "19e5:a2"


def probe(machine: Machine, findings: Findings) -> None:
    for vendor in sorted(pci.vendors(machine) - _HAVE_A_PROBE - _MAKE_CONSOLES):
        for device in pci.scan(machine, vendor):
            if _is_accelerator(device) and not machine.link_name(f"{device.path}/physfn"):
                accelerator = Accelerator(
                    id=device.address,
                    vendor=VENDOR,
                    product=pci_names.product(machine, device.pci_id),
                    pci_address=device.address,
                    pci_id=device.pci_id,
                    unsupported=True,
                )
                findings.accelerators.append(accelerator)
                findings.report(_unsupported(device), accelerator)


def _is_accelerator(device: PciDevice) -> bool:
    if device.vendor in _MAKE_ONLY_ACCELERATORS:
        return device.address.endswith(".0")
    computes = device.base_class == pci.ACCELERATOR_CLASS or (device.class_code or 0) >> 8 in _COMPUTE_CLASSES
    return computes and not device.pci_id.startswith(_BUILT_INTO_A_CPU)


def _unsupported(device: PciDevice) -> Problem:
    return Problem(
        code="accelerator_unsupported",
        severity=SEVERITY_INFO,
        message=f"The accelerator at {device.address} ({device.pci_id}) is not supported.",
        cause="gpufleet does not know its vendor, so it cannot check it or hand it out.",
        fix=f"`lspci -nns {device.address}` names it. Use its vendor's own tools.",
    )
