"""What the jobs themselves say that they did, and a lock for each GPU that its holder takes."""

import fcntl
from typing import NamedTuple

# It runs in the evidence's folder. Its arguments are the seconds to sleep or a gate to wait at, and the exit
# status of each attempt.
SCRIPT = r"""
ulimit -f unlimited
who="$GPUFLEET_JOB_ID $GPUFLEET_ATTEMPT $GPUFLEET_NODE_RANK"
mark() { echo "$1 $who ${CUDA_VISIBLE_DEVICES:--}" >> marks; }
trap 'mark stop; exit 143' TERM
mark start
file=3
for gpu in $(echo "$CUDA_VISIBLE_DEVICES" | tr , ' '); do
    eval "exec $file>>$gpu.lock"
    flock --nonblock $file; [ $? != 1 ] || mark clash
    file=$((file + 1))
done
echo "$who begins"
case $1 in [0-9]*) sleep "$1" ;; *) flock --shared "$1.lock" true ;; esac & wait $!
echo "$who ends" >&2
shift "$GPUFLEET_ATTEMPT"
trap '' TERM
mark end
exit "$1"
"""


class Mark(NamedTuple):
    kind: str
    job_id: str
    attempt: int
    rank: int
    gpus: list[str]


class Evidence:
    def __init__(self, folder):
        self.folder, self._locks = folder, {}
        folder.mkdir()
        (folder / "marks").touch()

    def marks(self):
        """In the order in which they were made, on whichever host."""
        lines = map(str.split, (self.folder / "marks").read_text().splitlines())
        return [
            Mark(kind, job_id, int(attempt), int(rank), [] if gpus == "-" else gpus.split(","))
            for kind, job_id, attempt, rank, gpus in lines
        ]

    def lock(self, *names):
        """GPUs or gates. A gate opens when the test's process ends, so no job outlasts that for long."""
        for name in names:
            self._locks[name] = (self.folder / f"{name}.lock").open("a")
            try:
                fcntl.flock(self._locks[name], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                latest = [mark for mark in self.marks() if name in mark.gpus][-1:]
                raise AssertionError(f"held twice: {name} was allocated after {latest}") from None

    def unlock(self, *names):
        for name in names:
            with self._locks.pop(name) as file:
                # Closing is not enough while a child that is being started has a copy.
                fcntl.flock(file, fcntl.LOCK_UN)

    def close(self):
        self.unlock(*self._locks)
