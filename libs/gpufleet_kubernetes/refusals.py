"""Tells from Kubernetes' words whether a refusal will pass. It has no code for that."""

import re

_PASSING = re.compile(r"exceeded quota|status unknown for quota|error looking up service account")
_BY_ADMISSION = re.compile(r"is forbidden|is invalid|denied (the )?request")
_BY_REGISTRY = re.compile(
    r"not ?found|manifest unknown|does not exist|denied|unauthorized|forbidden|no match for platform",
    re.IGNORECASE,
)


def is_passing(message: str) -> bool:
    return bool(_PASSING.search(message))


def is_final_for_pod(message: str) -> bool:
    """Of the reason why the Job controller could not create a pod."""
    return bool(_BY_ADMISSION.search(message)) and not is_passing(message)


def is_final_for_image(message: str) -> bool:
    """Of the reason why a kubelet could not pull an image."""
    return bool(_BY_REGISTRY.search(message))
