"""AMD GPUs: the PCI bus and KFD say what is there, and amd-smi adds to it."""

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_accelerators import checks, pci, values
from gpufleet_accelerators.amd import kernel, kfd, models, partitions, ras, recovery, smi, use, wsl
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.roster import Card, Driver, Roster

_DRIVER = Driver(
    {"amdgpu": "amdgpu"},
    install="Run `sudo modprobe amdgpu`, and if that fails `sudo apt install amdgpu-dkms` from AMD's "
    "repository. `sudo dmesg | grep amdgpu` says why a card was refused.",
    admit="Run `sudo usermod -aG render,video $USER` for the user that runs gpufleet, and log in again.",
    ids_are_render_nodes=True,
)


def probe(machine: Machine, findings: Findings) -> None:
    roster = Roster(machine, findings, _DRIVER)
    topology = kfd.read(machine)
    cards_by_node = kernel.add_cards(roster, topology.gpus)
    in_wsl = machine.is_wsl and not roster.cards
    _decide_use(roster)
    if in_wsl:
        wsl.add_cards(roster)
    elif not _should_let_sleep(roster):
        roster.consult(smi.tool(machine, {card.device.address for card in roster.cards if card.device}))
    for card in roster.cards:
        _complete(machine, card)
    partitions.complete(findings.accelerators)
    for gpu in findings.accelerators:
        if not (gpu.memory_mib or gpu.virtual or gpu.HasField("partition")):
            gpu.MergeFrom(Accelerator(nominal_memory_gb=models.SIZES_GB.get(gpu.name)))
    _decide_use(roster)
    roster.settle(shared_nodes=["/dev/kfd"])
    if in_wsl:
        # The driver is Windows', and nothing here tells its version.
        if findings.driver:
            findings.driver.ClearField("module")
        return
    kernel.report_absence_from_kfd(roster, topology, cards_by_node)
    kernel.connect(findings, topology.gpus, cards_by_node)
    recovery.check(roster)
    checks.run(roster, *ras.CHECKS)
    if gpus := [(cards_by_node[node.number].accelerator, node) for node in topology.gpus]:
        findings.use_readers.append(lambda now: use.read(now, gpus))


def _should_let_sleep(roster: Roster) -> bool:
    """amd-smi wakes every card. Whether one sleeps right now is not asked, or the facts would flicker."""
    cards = roster.driven
    may_sleep = any(
        roster.machine.read(f"{card.folder}/power/control") == "auto" for card in cards if card.folder
    )
    return may_sleep and all(card.accelerator.name and card.accelerator.memory_mib for card in cards)


def _complete(machine: Machine, card: Card) -> None:
    """Derives what neither the kernel nor the tool said outright."""
    gpu = card.accelerator
    device = _device_id(gpu)
    if card.device and not gpu.product:
        revision = machine.read_int(f"{card.device.path}/revision", 16)
        product = models.product_in_libdrm(machine, card.device.device, revision)
        gpu.MergeFrom(Accelerator(product=values.text(product)))
    if not gpu.name:
        gpu.MergeFrom(Accelerator(name=models.likely_name(device, gpu.product)))
    if gpu.pci_address and not gpu.render_node and not gpu.partition:
        kernel.set_render_node(gpu, pci.render_node(machine, gpu.pci_address))
    gpu.virtual = gpu.virtual or device in models.VIRTUAL_FUNCTIONS or gpu.product.endswith((" VF", " MxGPU"))


def _decide_use(roster: Roster) -> None:
    for gpu in (card.accelerator for card in roster.cards):
        if gpu.integrated or models.is_integrated(_device_id(gpu), gpu.compute_capability):
            gpu.integrated = gpu.unified_memory = True
            computes = models.is_made_for_compute(gpu.name, gpu.compute_capability)
            gpu.allocatable = computes or roster.machine.settings.allow_integrated


def _device_id(gpu: Accelerator) -> int | None:
    return values.number(gpu.pci_id.partition(":")[2], 16)
