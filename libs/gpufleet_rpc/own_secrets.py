"""The variables that hold gpufleet's own credentials, which no job inherits."""

SECRET_VARIABLES = ("GPUFLEET_TOKEN", "GPUFLEET_JOIN_TOKEN", "GPUFLEET_DATABASE", "GPUFLEET_WEBHOOK")
