"""Matches the kernel's cards with the GPUs that the driver reports, and gives each a state."""

import enum
from dataclasses import dataclass, field

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import fields
from gpufleet_accelerators.nvidia.gpu import Answer, Gpu
from gpufleet_accelerators.nvidia.kernel import Card


class State(enum.Enum):
    """Whether a GPU responds, and if not, why."""

    RESPONDING = enum.auto()
    # It has NVIDIA's driver, but neither NVML nor nvidia-smi could be queried.
    NOT_QUERIED = enum.auto()
    LOST = enum.auto()
    # It is on the bus, and the driver could not start it.
    FAILED = enum.auto()
    # It may be healthy, but this process has no access to it.
    HIDDEN = enum.auto()
    DRIVERLESS = enum.auto()
    PASSED_THROUGH = enum.auto()


@dataclass
class Device:
    """One GPU, with the facts of all sources merged."""

    gpu: Gpu
    state: State
    bound_driver: str | None = None
    record: Accelerator = field(default_factory=Accelerator)

    @property
    def is_running(self) -> bool:
        return self.state in (State.RESPONDING, State.NOT_QUERIED)

    @property
    def label(self) -> str:
        """How messages name the GPU, at the start of a sentence."""
        place = f"at {self.record.pci_address}" if self.record.pci_address else self.record.id
        return f"The {self.record.name or 'NVIDIA GPU'} {place}"


def merge_sources(
    machine: Machine, cards: list[Card], answer: Answer | None, *, lists_all: bool
) -> list[Device]:
    """One device for each card or reported GPU. `lists_all` says that the answer has every reachable GPU."""
    reported = list(answer.gpus) if answer else []
    pairs = _pair(cards, reported)
    devices = []
    for card, gpu in pairs:
        if card and gpu:
            gpu.complete_from(card.gpu)
        if card and card.is_passed_through:
            state = State.PASSED_THROUGH
        elif card and not card.has_nvidia_driver and (card.driver or not gpu):
            state = State.DRIVERLESS
        elif gpu:
            state = _state_of(gpu)
        elif card and (card.excluded or (lists_all and _is_confined(machine, len(reported)))):
            state = State.HIDDEN
        else:
            state = State.LOST if lists_all else State.NOT_QUERIED
        devices.append(Device(gpu or (card.gpu if card else Gpu()), state, card.driver if card else None))
    if all(device.gpu.address for device in devices):
        devices.sort(key=lambda device: device.gpu.address or "")
    return devices


def _pair(cards: list[Card], reported: list[Gpu]) -> list[tuple[Card | None, Gpu | None]]:
    pairs: list[tuple[Card | None, Gpu | None]] = []
    unmatched = {id(card.gpu): card for card in cards}
    without_address = []
    for gpu in reported:
        others = [card.gpu for card in unmatched.values()]
        same_gpu = gpu.find_in(others) or Gpu({fields.UUID: gpu.uuid or ""}).find_in(others)
        if same_gpu or gpu.address:
            pairs.append((unmatched.pop(id(same_gpu), None), gpu))
        else:
            without_address.append(gpu)
    with_driver = [card for card in unmatched.values() if card.has_nvidia_driver]
    if len(without_address) == len(with_driver):
        # The driver numbers its GPUs in order of address.
        pairs += zip(with_driver, without_address, strict=True)
        return pairs + [(card, None) for card in unmatched.values() if not card.has_nvidia_driver]
    # A GPU with no handle and no address must be one of the unmatched cards, so it is not added again.
    pairs += [(None, gpu) for gpu in without_address if gpu.has_handle or not with_driver]
    return pairs + [(card, None) for card in unmatched.values()]


def _state_of(gpu: Gpu) -> State:
    error = gpu.raw.get(fields.HANDLE_ERROR, "").lower()
    if "permission" in error or "blocked" in error:
        return State.HIDDEN
    # One unknown error is a bad sensor. These two together are a GPU that does not answer.
    is_unresponsive = all(
        "Unknown Error" in gpu.raw.get(name, "") for name in (fields.MEMORY, fields.POWER_STATE)
    )
    is_lost = is_unresponsive or gpu.says("GPU is lost") or (error and "requires reset" not in error)
    return State.LOST if is_lost else State.RESPONDING


def _is_confined(machine: Machine, answered: int) -> bool:
    """Whether a container or cgroup hides GPUs.

    It shows every card in sysfs, but only its own device nodes.
    """
    nodes = machine.names("dev", "nvidia[0-9]+")
    usable = sum(not machine.is_denied(f"dev/{name}", write=True) for name in nodes)
    return machine.exists("dev/nvidiactl") and usable <= answered and bool(answered or nodes)
