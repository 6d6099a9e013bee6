"""Names a program, and knows those that hold an accelerator without computing on it."""

import re

# What a capture calls each of them.
BYSTANDER = "bystander"
# The kernel keeps this much of a process's name.
_COMM_LENGTH = 15
# A driver lists these as compute when they decode or encode video. Their type cannot set them apart,
# as a renderer or a simulator is "C+G" too.
_DESKTOP = """
    X Xorg Xwayland gnome-shell mutter mutter-x11-frames gnome-remote-desktop-daemon gnome-control-center
    gnome-software gnome-text-editor nautilus ptyxis kgx loupe papers snapd-desktop-integration
    xdg-desktop-portal kwin kwin_x11 kwin_wayland plasmashell cinnamon xfwm4 picom sway Hyprland niri weston
    cosmic-comp gamescope firefox firefox-bin firefox-esr thunderbird chrome chromium chromium-browser brave
    msedge opera vivaldi-bin WebKitWebProcess electron code slack Discord steam steamwebhelper
"""
_SERVICES = """
    nvidia-persistenced nvidia-powerd nv-fabricmanager nvidia-imex nvidia-cuda-mps-server
    nvidia-cuda-mps-control
"""
_MONITORS = """
    nvidia-smi nvidia-settings nv-hostengine dcgm-exporter dcgmi nvtop nvitop gpustat btop amd-smi rocm-smi
    rocminfo rdcd amdgpu_top tt-smi tt-telemetry tt_telemetry_server hl-smi neuron-ls neuron-top
    neuron-monitor tpu-info xpu-smi xpumd intel_gpu_top
"""
_BYSTANDERS = {name[:_COMM_LENGTH] for name in f"{BYSTANDER} {_DESKTOP} {_SERVICES} {_MONITORS}".split()}
# Chromium and everything built on it draw in such a process.
_DRAWS_PAGES = " --type=gpu-process"


def short_name(command: str) -> str:
    """The executable's base name. A program may have put its arguments where its path was."""
    if command.startswith("[") or command == "N/A":
        return ""
    return re.split(r"\s", command, maxsplit=1)[0].rpartition("/")[2]


def is_bystander(command: str) -> bool:
    return short_name(command)[:_COMM_LENGTH] in _BYSTANDERS or _DRAWS_PAGES in command
