"""Which idle accelerators are best together."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from gpufleet.common.v1 import accelerator_pb2 as pb
from gpufleet.common.v1.accelerator_pb2 import Link

FAST_LINK = 100
_SCORES = {
    pb.LINK_TYPE_NVLINK: FAST_LINK,
    pb.LINK_TYPE_XGMI: FAST_LINK,
    pb.LINK_TYPE_SAME_BOARD: 60,
    pb.LINK_TYPE_PCIE_SWITCH: 50,
    pb.LINK_TYPE_PCIE_SWITCHES: 40,
    pb.LINK_TYPE_HOST_BRIDGE: 30,
    pb.LINK_TYPE_NUMA_NODE: 20,
    pb.LINK_TYPE_CROSS_SOCKET: 10,
}
# Any four of eight. With more sets than this, a few are grown instead.
_MOST_SETS_TRIED = 70

Matrix = list[list[int]]


def scores(ids: Sequence[str], links: Iterable[Link]) -> Matrix:
    """How well each pair is joined."""
    place = {each: number for number, each in enumerate(ids)}
    matrix = [[0] * len(ids) for _ in ids]
    # Backwards, since the first link that names a pair wins.
    for link in reversed(list(links)):
        score = _SCORES.get(link.type, 0) * (link.count or 1)
        members = [place[each] for each in link.accelerator_ids if each in place]
        for one in members:
            row = matrix[one]
            for other in members:
                row[other] = score
            row[one] = 0
    return matrix


def best(matrix: Matrix, count: int, fixed: Sequence[int] = ()) -> list[int]:
    """The best-joined set that has the fixed ones. Of equals, the least joined to those that stay idle.

    That second rule uses up a broken group before it breaks a whole one.
    """
    ties = list(map(sum, matrix))
    free = [each for each in range(len(matrix)) if each not in fixed]

    def worth(chosen: Sequence[int]) -> tuple[int, int]:
        inside = sum([matrix[one][other] for one, other in itertools.combinations(chosen, 2)])
        return inside, -sum([ties[each] for each in chosen])

    if math.comb(len(free), count - len(fixed)) <= _MOST_SETS_TRIED:
        sets = [[*fixed, *more] for more in itertools.combinations(free, count - len(fixed))]
    else:
        sets = list(_grown(matrix, count, fixed))
    return sorted(max(sets, key=worth))


def _grown(matrix: Matrix, count: int, fixed: Sequence[int]) -> Iterator[list[int]]:
    """Sets that each start somewhere else, and add whichever is closest and promises most."""
    # The sums of each one's best links: none, one, two and so on.
    promise = [(0, *itertools.accumulate(sorted(row, reverse=True))) for row in matrix]
    unlike = {sums: each for each, sums in reversed(list(enumerate(promise)))}
    for start in [fixed] if fixed else zip(sorted(unlike.values())):
        chosen = list(start)
        while (to_come := count - len(chosen) - 1) >= 0:
            gains = map(sum, zip(*(matrix[each] for each in chosen), strict=True))
            merits = (
                (gain + sums[to_come], -sums[-1], -each)
                for each, (gain, sums) in enumerate(zip(gains, promise, strict=True))
                if each not in chosen
            )
            chosen.append(-max(merits)[-1])
        yield chosen
