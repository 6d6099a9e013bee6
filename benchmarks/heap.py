"""`gpufleet`, which on a signal prints what its heap holds. Resident size can hide a small leak."""

import ctypes
import gc
import signal
import sys
from typing import NamedTuple

from benchmarks.harness import Started

COMMAND = (sys.executable, "-m", "benchmarks.heap")
_REPORT = r"heap: (\d+ [\d.]+)\n"


class _Mallinfo(ctypes.Structure):
    _fields_ = (
        ("_arena_and_counts", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_fast_bins", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("_free", ctypes.c_size_t * 2),
    )


class Heap(NamedTuple):
    objects: int
    malloc_mb: float

    @classmethod
    def now(cls) -> "Heap":
        gc.collect()
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = _Mallinfo
        malloc = mallinfo()
        return cls(sys.getallocatedblocks(), (malloc.in_use + malloc.mapped) / 1e6)

    @classmethod
    def of(cls, service: Started) -> "Heap":
        earlier = len(service.matches(_REPORT))
        service.process.send_signal(signal.SIGUSR1)
        objects, malloc_mb = service.wait_for(_REPORT, earlier).split()
        return cls(int(objects), float(malloc_mb))


if __name__ == "__main__":
    from gpufleet_cli.main import main

    signal.signal(signal.SIGUSR1, lambda *_: print("heap:", *Heap.now(), flush=True))
    main()
