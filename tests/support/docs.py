"""Reads the code blocks of a page under docs/."""

import re

from tests.support.needs import PROJECT


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (PROJECT / "docs" / page).read_text())
