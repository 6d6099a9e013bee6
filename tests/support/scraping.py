import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.support import needs


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(text, name, **labels):
    """None if there is no such series."""
    found = [
        each.value for each in samples(text) if each.name == name and labels.items() <= each.labels.items()
    ]
    return sum(found) if found else None


def promtool(*arguments, text=""):
    done = subprocess.run([needs.program("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
