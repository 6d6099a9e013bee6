"""The facts of a GPU, by the names that `nvidia-smi --query-gpu` gives them. Every source uses these."""

INDEX = "index"
UUID = "uuid"
ADDRESS = "pci.bus_id"
PRODUCT = "name"
MEMORY = "memory.total"
DRIVER = "driver_version"
COMPUTE_CAPABILITY = "compute_cap"
DEVICE_ID = "pci.device_id"
MIG_MODE = "mig.mode.current"
# Asked for only because a GPU that needs a reset says so in its place.
POWER_STATE = "pstate"
ECC_ERRORS = "ecc.errors.uncorrected.volatile.total"
RETIREMENT_PENDING = "retired_pages.pending"
RETIRED_SINGLE_BIT = "retired_pages.single_bit_ecc.count"
RETIRED_DOUBLE_BIT = "retired_pages.double_bit.count"
REMAP_PENDING = "remapped_rows.pending"
REMAP_FAILED = "remapped_rows.failure"
FABRIC_STATE = "fabric.state"
FABRIC_STATUS = "fabric.status"
RECOVERY_ACTION = "gpu_recovery_action"

# The query has no names for these.
MINOR = "minor_number"
NUMA_NODE = "numa_node"
VIRTUALIZATION = "virtualization_mode"
# Why the driver gave no handle for the GPU.
HANDLE_ERROR = "handle_error"

IDENTITY = (INDEX, UUID, ADDRESS, PRODUCT, MEMORY, DRIVER)
DETAIL = (
    COMPUTE_CAPABILITY,
    DEVICE_ID,
    MIG_MODE,
    POWER_STATE,
    ECC_ERRORS,
    RETIREMENT_PENDING,
    RETIRED_SINGLE_BIT,
    RETIRED_DOUBLE_BIT,
)
# Oldest first, so a driver that lacks one lacks those after it.
RECENT = (REMAP_PENDING, REMAP_FAILED, FABRIC_STATE, FABRIC_STATUS, RECOVERY_ACTION)
