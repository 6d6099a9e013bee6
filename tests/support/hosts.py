import json

from gpufleet_accelerators.detection import Detector
from gpufleet_accelerators.settings import Settings
from tests.support.needs import corpus_file


def detect(tree, previous=None, **settings):
    return Detector(Settings(root=tree.root, **settings)).detect(previous)


def codes(snapshot):
    return [problem.code for problem in snapshot.info.problems]


def problem(snapshot, code):
    [found] = [problem for problem in snapshot.info.problems if problem.code == code]
    return found


def found(snapshot):
    """Each problem's code, and the number of its accelerator."""
    numbers = {each.id: number for number, each in enumerate(snapshot.info.accelerators)}
    return [(each.code, numbers.get(each.accelerator_id)) for each in snapshot.info.problems]


def write_log(tree, *messages):
    """The kernel's. A message is at 100 seconds after boot, or is a pair of seconds and text."""
    timed = (each if isinstance(each, tuple) else (100, each) for each in messages)
    tree.write("dev/kmsg", "\n".join(f"4,{n},{at * 10**6},-;{text}" for n, (at, text) in enumerate(timed)))


def unpack(tree, name):
    """Writes a corpus host-tree or flat-tree beneath the root, and returns the file's content."""
    captured = json.loads(corpus_file(name).read_text())
    is_host_tree = "files" in captured
    for path, text in (captured["files"] if is_host_tree else captured).items():
        (tree.root / path).parent.mkdir(parents=True, exist_ok=True)
        (tree.root / path).write_text(text)
    for path, target in (captured["links"] if is_host_tree else {}).items():
        (tree.root / path).parent.mkdir(parents=True, exist_ok=True)
        (tree.root / path).symlink_to(target)
    for path in captured.get("executable", ()) if is_host_tree else ():
        (tree.root / path).chmod(0o755)
    return captured
