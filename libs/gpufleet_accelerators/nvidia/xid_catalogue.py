"""What to do about each Xid, by the immediate action in NVIDIA's catalogue of October 2025."""

import enum

from gpufleet_accelerators.nvidia.xid_log import Xid


class Action(enum.Enum):
    """What NVIDIA advises after an Xid."""

    IGNORE = enum.auto()
    RESTART_APP = enum.auto()
    # The catalogue says to restart the application, though it is the memory that failed.
    CONTAINED = enum.auto()
    RESET_GPU = enum.auto()
    REBOOT = enum.auto()
    RESTART_VM = enum.auto()
    CHECK_CABLES = enum.auto()
    # Also for an Xid that is unused or newer than the catalogue.
    CONTACT_SUPPORT = enum.auto()


_NVLINK5 = range(144, 151)
_NUMBERS = {
    Action.IGNORE: (
        14,
        37,
        38,
        44,
        63,
        66,
        67,
        92,
        93,
        106,
        107,
        108,
        121,
        137,
        141,
        152,
        153,
        157,
        160,
        161,
    ),
    Action.RESTART_APP: (
        *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80),
        *(82, 83, 84, 85, 86, 88, 89, *range(96, 106), *range(126, 136), 139),
        # These call for nothing, and say that a program was stopped.
        *(43, 45),
    ),
    Action.CONTAINED: (94,),
    Action.RESET_GPU: (
        *(46, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158),
        # Their own workflows begin with a reset: double-bit errors, and NVLink.
        *(48, 171, 172, 74, *_NVLINK5),
    ),
    Action.REBOOT: (79,),
    Action.RESTART_VM: (151,),
    Action.CHECK_CABLES: (54,),
}
_ACTIONS = {number: action for action, numbers in _NUMBERS.items() for number in numbers}


def action_for(xid: Xid) -> Action:
    if xid.number in _NVLINK5 and "nonfatal" in xid.text.lower().replace("-", ""):
        return Action.CONTACT_SUPPORT
    return _ACTIONS.get(xid.number, Action.CONTACT_SUPPORT)
