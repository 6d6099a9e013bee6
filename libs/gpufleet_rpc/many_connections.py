"""Sets up a process that may hold thousands of connections."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc

TIMER_SLACK_NANOSECONDS = 100_000_000
# Of the main thread. A new thread takes it from the one that starts it.
_TIMER_SLACK = Path("/proc/self/timerslack_ns")
_NEW_OBJECTS_BETWEEN_COLLECTIONS = 20_000


@contextmanager
def prepared() -> Iterator[None]:
    """For the main thread, before its first use of gRPC.

    Most of a ping's cost is waking gRPC's threads. If their timers may run a little late, the kernel wakes
    them once for many pings. The event loop's timers stay exact.
    """
    # Each connection is a hundred objects that live long, which the collector would walk again and again.
    gc.set_threshold(_NEW_OBJECTS_BETWEEN_COLLECTIONS)
    with ExitStack() as stack:
        with suppress(OSError):
            usual = _TIMER_SLACK.read_text()
            _TIMER_SLACK.write_text(str(TIMER_SLACK_NANOSECONDS))
            # The threads start with the first channel, and end with the last. This one never connects.
            stack.enter_context(grpc.insecure_channel(f"unix:{os.devnull}"))
            _TIMER_SLACK.write_text(usual)
        yield
