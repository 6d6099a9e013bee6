"""Which idle accelerators are best together."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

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
# Any four of eight. With more sets than this, one is grown from each accelerator instead.
_MOST_SETS_TRIED = 70
# Makes any gain within a set outweigh all that it takes from the rest.
_INSIDE = 2**30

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

    def worth(chosen: Sequence[int]) -> int:
        inside = sum([matrix[one][other] for one, other in itertools.combinations(chosen, 2)])
        return inside * _INSIDE - sum([ties[each] for each in chosen])

    if math.comb(len(free), count - len(fixed)) <= _MOST_SETS_TRIED:
        sets = [[*fixed, *more] for more in itertools.combinations(free, count - len(fixed))]
    else:
        weighted = [[score * _INSIDE for score in row] for row in matrix]
        sets = [_grow(weighted, ties, start, count) for start in ([fixed] if fixed else zip(free))]
    return sorted(max(sets, key=worth))


def _grow(weighted: Matrix, ties: list[int], start: Sequence[int], count: int) -> list[int]:
    chosen: list[int] = []
    gains = list(map(operator.neg, ties))
    for turn in range(count):
        newcomer = start[turn] if turn < len(start) else gains.index(max(gains))
        chosen.append(newcomer)
        if len(chosen) < count:
            gains = list(map(operator.add, gains, weighted[newcomer]))
            gains[newcomer] = -(2**60)
    return chosen
