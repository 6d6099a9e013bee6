"""Each vendor's container runtime, and the variable that it takes its devices from."""

RUNTIMES = {
    "nvidia": ("nvidia", "NVIDIA_VISIBLE_DEVICES"),
    "amd": ("amd", "AMD_VISIBLE_DEVICES"),
    "intel": ("habana", "HABANA_VISIBLE_DEVICES"),
}
