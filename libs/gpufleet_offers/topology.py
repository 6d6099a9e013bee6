"""Scores the links between accelerators, and picks the best-connected set."""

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
# Enough for any four of eight. With more sets than this, the search is greedy.
_MAX_SETS_TRIED = 70

Matrix = list[list[int]]


def link_scores(ids: Sequence[str], links: Iterable[Link]) -> Matrix:
    """A score for each pair of accelerators. A faster link scores higher."""
    index_of = {accelerator_id: number for number, accelerator_id in enumerate(ids)}
    matrix = [[0] * len(ids) for _ in ids]
    # Backwards, since the first link that names a pair wins.
    for link in reversed(list(links)):
        score = _SCORES.get(link.type, 0) * (link.count or 1)
        members = [
            index_of[accelerator_id] for accelerator_id in link.accelerator_ids if accelerator_id in index_of
        ]
        for one in members:
            row = matrix[one]
            for other in members:
                row[other] = score
            row[one] = 0
    return matrix


def best_connected(matrix: Matrix, count: int, fixed: Sequence[int] = ()) -> list[int]:
    """The best-connected set of `count` rows that includes `fixed`.

    Of equal sets it takes the one least connected to the rest, which keeps whole NVLink groups free.
    """
    link_totals = list(map(sum, matrix))
    free = [number for number in range(len(matrix)) if number not in fixed]

    def score(chosen: Sequence[int]) -> tuple[int, int]:
        inside = sum([matrix[one][other] for one, other in itertools.combinations(chosen, 2)])
        return inside, -sum([link_totals[number] for number in chosen])

    if math.comb(len(free), count - len(fixed)) <= _MAX_SETS_TRIED:
        sets = [[*fixed, *more] for more in itertools.combinations(free, count - len(fixed))]
    else:
        sets = list(_greedy_sets(matrix, count, fixed))
    return sorted(max(sets, key=score))


def _greedy_sets(matrix: Matrix, count: int, fixed: Sequence[int]) -> Iterator[list[int]]:
    """Builds one set from each distinct starting point, always adding the most promising accelerator."""
    # For each accelerator, the sums of its best links: none, one, two and so on.
    best_sums = [(0, *itertools.accumulate(sorted(row, reverse=True))) for row in matrix]
    distinct = {sums: number for number, sums in reversed(list(enumerate(best_sums)))}
    for start in [fixed] if fixed else zip(sorted(distinct.values())):
        chosen = list(start)
        while (to_come := count - len(chosen) - 1) >= 0:
            gains = map(sum, zip(*(matrix[number] for number in chosen), strict=True))
            ranked = (
                (gain + sums[to_come], -sums[-1], -number)
                for number, (gain, sums) in enumerate(zip(gains, best_sums, strict=True))
                if number not in chosen
            )
            chosen.append(-max(ranked)[-1])
        yield chosen
