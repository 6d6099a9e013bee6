"""Joins the kernel's cards with the driver's answer, and says what state each one is in."""

import enum
from dataclasses import dataclass, field

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import fields
from gpufleet_accelerators.nvidia.gpu import Answer, Gpu
from gpufleet_accelerators.nvidia.kernel import Card


class State(enum.Enum):
    ANSWERS = enum.auto()
    # The kernel drives it, and nobody could ask more.
    UNASKED = enum.auto()
    LOST = enum.auto()
    # It is on the bus, and the driver could not start it.
    FAILED = enum.auto()
    # It may be well, but this process is not given it.
    HIDDEN = enum.auto()
    DRIVERLESS = enum.auto()
    PASSED_THROUGH = enum.auto()


@dataclass
class Device:
    gpu: Gpu
    state: State
    bound_driver: str | None = None
    record: Accelerator = field(default_factory=Accelerator)

    @property
    def is_running(self) -> bool:
        return self.state in (State.ANSWERS, State.UNASKED)

    @property
    def label(self) -> str:
        """For the start of a sentence."""
        place = f"at {self.record.pci_address}" if self.record.pci_address else self.record.id
        return f"The {self.record.name or 'NVIDIA GPU'} {place}"


def take(machine: Machine, cards: list[Card], answer: Answer | None, *, lists_all: bool) -> list[Device]:
    """`lists_all`: the answer leaves out no GPU that the driver can reach."""
    said = list(answer.gpus) if answer else []
    pairs = _pair(cards, said)
    devices = []
    for card, gpu in pairs:
        if card and gpu:
            gpu.complete_from(card.gpu)
        if card and card.is_passed_through:
            state = State.PASSED_THROUGH
        elif card and not card.is_driven and (card.driver or not gpu):
            state = State.DRIVERLESS
        elif gpu:
            state = _state_of(gpu)
        elif card and (card.excluded or (lists_all and _is_confined(machine, len(said)))):
            state = State.HIDDEN
        else:
            state = State.LOST if lists_all else State.UNASKED
        devices.append(Device(gpu or (card.gpu if card else Gpu()), state, card.driver if card else None))
    if all(device.gpu.address for device in devices):
        devices.sort(key=lambda device: device.gpu.address or "")
    return devices


def _pair(cards: list[Card], said: list[Gpu]) -> list[tuple[Card | None, Gpu | None]]:
    pairs: list[tuple[Card | None, Gpu | None]] = []
    silent = {id(card.gpu): card for card in cards}
    placeless = []
    for gpu in said:
        others = [card.gpu for card in silent.values()]
        twin = gpu.find_in(others) or Gpu({fields.UUID: gpu.uuid or ""}).find_in(others)
        if twin or gpu.address:
            pairs.append((silent.pop(id(twin), None), gpu))
        else:
            placeless.append(gpu)
    driven = [card for card in silent.values() if card.is_driven]
    if len(placeless) == len(driven):
        # The driver numbers its GPUs in order of address.
        pairs += zip(driven, placeless, strict=True)
        return pairs + [(card, None) for card in silent.values() if not card.is_driven]
    # A GPU that has no handle and no address is one of the silent cards.
    pairs += [(None, gpu) for gpu in placeless if gpu.has_handle or not driven]
    return pairs + [(card, None) for card in silent.values()]


def _state_of(gpu: Gpu) -> State:
    error = gpu.words.get(fields.HANDLE_ERROR, "").lower()
    if "permission" in error or "blocked" in error:
        return State.HIDDEN
    # One unknown error is a bad sensor. These two together are a GPU that does not answer.
    is_mute = all("Unknown Error" in gpu.words.get(name, "") for name in (fields.MEMORY, fields.POWER_STATE))
    is_lost = is_mute or gpu.says("GPU is lost") or (error and "requires reset" not in error)
    return State.LOST if is_lost else State.ANSWERS


def _is_confined(machine: Machine, answered: int) -> bool:
    """A container or a cgroup shows every card in sysfs, and the device nodes of just its own."""
    nodes = machine.names("dev", "nvidia[0-9]+")
    usable = sum(not machine.is_denied(f"dev/{name}", write=True) for name in nodes)
    return machine.exists("dev/nvidiactl") and usable <= answered and bool(answered or nodes)
