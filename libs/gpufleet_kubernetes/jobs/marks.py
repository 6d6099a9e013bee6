"""The labels and annotations in which a Job keeps gpufleet's state, so that any replica can take it over."""

import json

from google.protobuf import json_format

from gpufleet.common.v1.execution_pb2 import Execution

# Labels. The first two are on the pod too.
FLEET = "gpufleet/fleet-uid"
EXECUTION = "gpufleet/execution"
ACKNOWLEDGED = "gpufleet/acknowledged"

# Annotations, each with an `Execution`. What was asked for is on the pod too.
ASKED = "gpufleet/asked"
# Empty until it is to stop, and then the ending that it is to have.
STOP = "gpufleet/stop"
ENDED = "gpufleet/ended"
# Set once all that its pod needs is there. Until then the Job is suspended.
RELEASED = "gpufleet/released"

CONTAINER = "job"


def written(execution: Execution) -> str:
    return json.dumps(json_format.MessageToDict(execution, preserving_proto_field_name=True))


def read(text: object) -> Execution | None:
    try:
        return (
            json_format.Parse(text, Execution(), ignore_unknown_fields=True)
            if isinstance(text, str)
            else None
        )
    except json_format.ParseError:
        return None


def secret_names(execution_id: str) -> tuple[str, str]:
    """For the environment, and for the logins to registries."""
    return f"{execution_id}-env", f"{execution_id}-pull"
