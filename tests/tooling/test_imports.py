"""Tests and benchmarks share code through tests/support alone."""

import re

from tests.support.needs import PROJECT

# Benchmarks import by a name in a string, so this reads the text and not the import statements.
OUTSIDE_SUPPORT = re.compile(r"\btests\.(?!support\b)\w+|from tests import (?!support\b)|^\s*from \.")


def test_helpers_are_imported_only_from_the_support_package():
    paths = [*PROJECT.glob("tests/**/*.py"), *PROJECT.glob("benchmarks/*.py")]
    imports = [
        f"{path.relative_to(PROJECT)}:{number}: {line}"
        for path in paths
        if not path.samefile(__file__)
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if OUTSIDE_SUPPORT.search(line)
    ]
    assert not imports, "Move what these lines import to tests/support:\n" + "\n".join(imports)
