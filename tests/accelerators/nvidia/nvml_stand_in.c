/* A stand-in for libnvidia-ml: a host of H100s, steered by NVML_* variables in the environment.
 * Compiled against the real nvml.h, so a wrong signature or layout fails to build or to read.
 * With -DMINIMAL it exports only what identifies a GPU. */
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SLICES 4
static const char *const PROFILES[SLICES] = {"3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"};
static const unsigned long long SLICE_MIB[SLICES] = {40448, 20096, 9984, 9984};

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

/* A handle is the GPU's index, and the slice's number plus one. */
static nvmlDevice_t handle(unsigned gpu, unsigned slice) {
    return (nvmlDevice_t)(uintptr_t)(0x10000 | gpu << 8 | slice);
}
static int gpu_of(nvmlDevice_t device) { return (uintptr_t)device >> 8 & 0xff; }
static int slice_of(nvmlDevice_t device) { return (uintptr_t)device & 0xff; }
static int is(const char *name, nvmlDevice_t device) { return setting(name, -1) == gpu_of(device); }

static nvmlReturn_t locate(int gpu, nvmlPciInfo_t *pci) {
    snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", 0x13 + 8 * (gpu / 2) + gpu % 2);
    pci->pciDeviceId = 0x233010DE;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) {
    fputs("a warning from the library", stdout);
    fflush(stdout);
    if (getenv("NVML_HANG")) sleep(60);
    if (getenv("NVML_CRASH")) _exit(139);
    return setting("NVML_INIT", NVML_SUCCESS);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = setting("NVML_COUNT", 2);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    *device = handle(index, 0);
    return is("NVML_LOST", *device) ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    char name[32];
    snprintf(name, sizeof name, "NVML_UUID_%d_%d", gpu_of(device), slice_of(device));
    snprintf(uuid, length, "%s", getenv(name));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    int slice = slice_of(device);
    snprintf(name, length, "NVIDIA H100 80GB HBM3%s%s", slice ? " MIG " : "", slice ? PROFILES[slice - 1] : "");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    memory->total = (slice_of(device) ? SLICE_MIB[slice_of(device) - 1] : 81559ULL) << 20;
    return NVML_SUCCESS;
}

#ifndef MINIMAL
nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
    snprintf(version, length, "570.172.08");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *version, unsigned length) {
    snprintf(version, length, "12.570.195.03");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
    *version = 12080;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    return locate(gpu_of(device), pci);
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
    *major = 9, *minor = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor) {
    *minor = gpu_of(device);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t device, unsigned size, unsigned long *nodes,
                                         nvmlAffinityScope_t scope) {
    *nodes = 1 << gpu_of(device) / 2;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetVirtualizationMode(nvmlDevice_t device, nvmlGpuVirtualizationMode_t *mode) {
    *mode = is("NVML_VGPU", device) ? NVML_GPU_VIRTUALIZATION_MODE_VGPU : NVML_GPU_VIRTUALIZATION_MODE_NONE;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    *current = *pending = setting("NVML_MIG", 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    *count = 7;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *slice) {
    *slice = handle(gpu_of(device), index + 1);
    return index < SLICES ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetPerformanceState(nvmlDevice_t device, nvmlPstates_t *state) {
    *state = NVML_PSTATE_0;
    return is("NVML_STUCK", device) ? NVML_ERROR_RESET_REQUIRED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *count) {
    int is_asked = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && counter == NVML_VOLATILE_ECC;
    *count = is_asked ? is("NVML_ECC", device) : 7;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRetiredPagesPendingStatus(nvmlDevice_t device, nvmlEnableState_t *pending) {
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected,
                                       unsigned *pending, unsigned *failed) {
    *corrected = *uncorrected = 5;
    *pending = is("NVML_REMAP_PENDING", device), *failed = is("NVML_REMAP_FAILED", device);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t *info) {
    info->state = is("NVML_NO_FABRIC", device) ? NVML_GPU_FABRIC_STATE_IN_PROGRESS : NVML_GPU_FABRIC_STATE_COMPLETED;
    info->status = NVML_SUCCESS;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
    int is_known = values->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
    values->nvmlReturn = is_known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
    values->value.uiVal = is("NVML_RESET", device) ? NVML_GPU_RECOVERY_ACTION_GPU_RESET : 0;
    return NVML_SUCCESS;
}

static nvmlReturn_t one_process(int is_there, unsigned pid, unsigned *count, nvmlProcessInfo_t *processes) {
    unsigned room = *count;
    *count = is_there;
    if (is_there && !room) return NVML_ERROR_INSUFFICIENT_SIZE;
    if (is_there) processes->pid = pid;
    return NVML_SUCCESS;
}

/* The process of NVML_BUSY is on the first slice of a split card, which cannot be asked as a whole. */
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_t *processes) {
    if (getenv("NVML_USE_HANG")) sleep(60);
    if (getenv("NVML_USE_CRASH")) _exit(139);
    if (is("NVML_USE_DENIED", device) || (getenv("NVML_MIG") && !slice_of(device))) return NVML_ERROR_NO_PERMISSION;
    return one_process(is("NVML_BUSY", device) && slice_of(device) < 2, 41000 + gpu_of(device), count, processes);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                        nvmlProcessInfo_t *processes) {
    return one_process(is("NVML_MPS", device), 77, count, processes);
}

nvmlReturn_t nvmlSystemGetProcessName(unsigned pid, char *name, unsigned length) {
    snprintf(name, length, "/srv/thesis/train\n--token=a/b");
    return NVML_SUCCESS;
}

/* With NVML_BRIDGED, GPUs 0 and 1 share a bridge of 12 links. Otherwise all are on NVSwitches. */
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *active) {
    *active = !getenv("NVML_BRIDGED") || (link < 12 && gpu_of(device) < 2);
    return link < 18 ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link,
                                                 nvmlIntNvLinkDeviceType_t *type) {
    *type = getenv("NVML_BRIDGED") ? NVML_NVLINK_DEVICE_TYPE_GPU : NVML_NVLINK_DEVICE_TYPE_SWITCH;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *pci) {
    return locate(gpu_of(device) ^ 1, pci);
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t one, nvmlDevice_t other,
                                                 nvmlGpuTopologyLevel_t *level) {
    *level = NVML_TOPOLOGY_HOSTBRIDGE;
    return NVML_SUCCESS;
}
#endif
