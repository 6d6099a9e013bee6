"""Ways to give a root an nvidia-smi that behaves in one way or another."""

import shlex

UUID = "GPU-11111111-2222-4333-8444-555555555555"
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"
NOT_LOADED = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."


def say(tree, text, status=0):
    """The same words, whatever is asked."""
    tree.add_tool("usr/bin/nvidia-smi", f"printf '%s\\n' {shlex.quote(text)}; exit {status}")


def wrap(tree, script, path="usr/bin/nvidia-smi"):
    """Runs `script` first. In it, `real` runs the tool that was there."""
    real = (tree.root / path).rename(tree.root / "real-smi")
    tree.add_tool(path, f'real() {{ "{real}" "$@"; }}\n{script}\nreal "$@"')


def record_calls(tree):
    """Returns a function that gives the arguments of each call so far."""
    log = tree.root / "calls"
    log.touch()
    tool = tree.root / "usr/bin/nvidia-smi"
    tool.write_text(tool.read_text().replace("\n", f'\necho "$*" >> "{log}"\n', 1))
    return lambda: log.read_text().splitlines()


def reject(tree, *names):
    """As a driver does that is older than those fields."""
    wrap(
        tree,
        f"""for field in $(echo "${{1#*=}}" | tr , ' '); do case $field in {"|".join(names)})
        echo "Field \\"$field\\" is not a valid field to query."; exit 2;; esac; done""",
    )


def usable(snapshot):
    return [each.allocatable for each in snapshot.info.accelerators]


def serve(tree, **answers):
    """By the first argument, without its dashes."""
    for option, text in answers.items():
        tree.write(f"answers/{option}", text)
    tree.write("proc/sys/kernel/arch", "x86_64")
    tree.add_tool("usr/bin/nvidia-smi", f'option=${{1%%-gpu=*}}; cat "{tree.root}/answers/${{option##*-}}"')


def xid(number, text="pid=1, name=python"):
    return f"NVRM: Xid (PCI:0000:14:00): {number}, {text}"
