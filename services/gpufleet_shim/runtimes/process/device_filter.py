"""Keeps the processes of a cgroup v2 from opening some character devices, with an eBPF program."""

import ctypes
import errno
import os
import struct
from collections.abc import Collection

_BPF_SYSCALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "loongarch64": 280, "ppc64le": 361}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
# The programs of the cgroups above it, such as a container's, still apply.
_ALLOW_MULTI = 2
_CHARACTER_DEVICE = 2
_LOAD_WORD, _AND, _MOVE, _JUMP_UNLESS_EQUAL, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95

_libc = ctypes.CDLL(None, use_errno=True)


def forbid(cgroup: str, devices: Collection[int]) -> None:
    """The kernel frees the program when the cgroup is removed."""
    code = _program(devices)
    instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = ctypes.addressof(instructions), ctypes.addressof(licence)
    folder = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
    try:
        program = _bpf(_PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *addresses))
        try:
            _bpf(_PROG_ATTACH, struct.pack("IIII", folder, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))
        finally:
            os.close(program)
    finally:
        os.close(folder)


def _program(devices: Collection[int]) -> bytes:
    """Register 1 points to three words: the access and the type of device, its major and its minor."""
    code = [
        _instruction(_LOAD_WORD, 2, source=1, offset=0),
        _instruction(_AND, 2, value=0xFFFF),
        _instruction(_LOAD_WORD, 3, source=1, offset=4),
        _instruction(_LOAD_WORD, 4, source=1, offset=8),
    ]
    for device in devices:
        code += [
            _instruction(_JUMP_UNLESS_EQUAL, 2, offset=4, value=_CHARACTER_DEVICE),
            _instruction(_JUMP_UNLESS_EQUAL, 3, offset=3, value=os.major(device)),
            _instruction(_JUMP_UNLESS_EQUAL, 4, offset=2, value=os.minor(device)),
            _instruction(_MOVE, 0, value=0),
            _instruction(_EXIT),
        ]
    return b"".join([*code, _instruction(_MOVE, 0, value=1), _instruction(_EXIT)])


def _instruction(
    operation: int, register: int = 0, *, source: int = 0, offset: int = 0, value: int = 0
) -> bytes:
    return struct.pack("<BBhi", operation, source << 4 | register, offset, value)


def _bpf(command: int, attributes: bytes) -> int:
    if (number := _BPF_SYSCALLS.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    buffer = ctypes.create_string_buffer(attributes, 128)
    # A signal interrupts the kernel's verifier.
    for _ in range(5):
        result: int = _libc.syscall(ctypes.c_long(number), ctypes.c_long(command), buffer, ctypes.c_long(128))
        if result >= 0:
            return result
        if ctypes.get_errno() != errno.EAGAIN:
            break
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
