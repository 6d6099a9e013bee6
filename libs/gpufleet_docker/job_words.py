"""Rewords a refusal of a project for someone who knows it only as a job."""

import re

# The name of the one service of a job's project.
SERVICE = "job"
_OF_A_DEPLOY = re.compile(r" on endpoint \S+ \(\w+\)| The deploy is undone as soon as Docker answers\.")


def reworded(refusal: str, container: str = SERVICE) -> str:
    """Puts "this job" for the names of its service and its container."""
    name = re.escape(container)
    text = _OF_A_DEPLOY.sub("", refusal).removeprefix(f"{SERVICE}.")
    text = re.sub(rf"(^|(?<=\. ))({SERVICE}|{name})(?= )", "This job", text)
    return re.sub(rf"\b(In|give|removed) ({SERVICE}|{name})(?=[ ,])", r"\1 this job", text)
