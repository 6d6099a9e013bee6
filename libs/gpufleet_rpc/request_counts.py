"""Records a server's request counts and latencies for its metrics."""

import bisect
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpufleet_rpc.errors import GpufleetError

BOUNDS_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)
# Stands in a label for whatever is past its cap.
OTHER = "(other)"


@dataclass(slots=True)
class Tally:
    """A latency histogram for one method and status code."""

    # Not cumulative. The last counts those past every bound.
    bucket_counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_SECONDS) + 1))
    total_seconds: float = 0


class RequestCounts:
    """Counts and times requests by method and status code.

    Methods and codes must come from the server's own short lists, never from a caller.
    """

    def __init__(self) -> None:
        self.by_method_and_code: dict[tuple[str, str], Tally] = defaultdict(Tally)

    def record(self, method: str, code: str, seconds: float) -> None:
        tally = self.by_method_and_code[method, code]
        tally.bucket_counts[bisect.bisect_left(BOUNDS_SECONDS, seconds)] += 1
        tally.total_seconds += seconds

    @contextmanager
    def counting(self, method: str) -> Iterator[None]:
        """Records one call under the name of its gRPC status."""
        started, code = time.perf_counter(), "CANCELLED"
        try:
            yield
            code = "OK"
        except Exception as error:
            code = error.code if isinstance(error, GpufleetError) else "INTERNAL"
            raise
        finally:
            self.record(method, code, time.perf_counter() - started)
