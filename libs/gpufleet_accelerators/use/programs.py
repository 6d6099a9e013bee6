"""Recognizes bystanders: programs such as desktops and monitors, which open a GPU without computing."""

import re
from collections.abc import Sequence

from gpufleet_accelerators.use.unlisted import DISPLAY_MIB, RESERVE_MIB

# What captures call these programs.
_BYSTANDER, _DESKTOP_PROGRAM = "bystander", "desktop"
# The kernel keeps this much of a process's name.
_COMM_LENGTH = 15
# These can take as much memory as a small job, and are then known only by name.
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
_BYSTANDERS = {name[:_COMM_LENGTH] for name in f"{_BYSTANDER} {_SERVICES} {_MONITORS}".split()}
_DESKTOP_PROGRAMS = {name[:_COMM_LENGTH] for name in f"{_DESKTOP_PROGRAM} {_DESKTOP}".split()}
# Chromium and everything built on it draw in such a process.
_DRAWS_PAGES = " --type=gpu-process"
_PART_OF_A_DESKTOP = re.compile(r"(gnome|cosmic|plasma|kwin|xfce4|mate|cinnamon|budgie|lxqt|dde|xdg)[-_].*")
_INTERPRETER = re.compile(r"(i?python|pt_main_thread|ray::|julia|java|R$|MATLAB).*")
# A CUDA context alone takes more.
_TOO_SMALL_TO_COMPUTE_MIB = 100
# A renderer or a simulator draws too, and takes more than a window does.
WINDOW_MIB = 512


def short_name(command: str) -> str:
    """The executable's base name. A program may have put its arguments where its path was."""
    if command.startswith("[") or command == "N/A":
        return ""
    return re.split(r"\s", command, maxsplit=1)[0].rpartition("/")[2]


def is_bystander(commands: Sequence[str], memory_mib: int | None = None, context: str = "") -> bool:
    """Whether a process has the GPU open without computing on it.

    `commands` are the process's names. `context` is `C`, `G` or `C+G`, for compute and graphics.
    """
    names = list(map(short_name, commands))
    if any(name[:_COMM_LENGTH] in _BYSTANDERS for name in names):
        return (memory_mib or 0) < DISPLAY_MIB
    if any(map(_is_of_the_desktop, commands)):
        # One that only computes may be a job of the same name.
        return (memory_mib or 0) < (WINDOW_MIB if context == "C" else DISPLAY_MIB)
    if context == "G":
        return (memory_mib or 0) < RESERVE_MIB
    draws = "G" in context if context else any(map(_PART_OF_A_DESKTOP.fullmatch, names))
    if any(map(_INTERPRETER.fullmatch, names)):
        limit = _TOO_SMALL_TO_COMPUTE_MIB if draws else 0
    else:
        limit = WINDOW_MIB if draws else 0 if context else _TOO_SMALL_TO_COMPUTE_MIB
    return 0 < (memory_mib or 0) < limit


def anonymous(command: str) -> str:
    """A name for a capture that hides the command, but is classified the same way."""
    name = short_name(command)
    if name[:_COMM_LENGTH] in _BYSTANDERS:
        return _BYSTANDER
    if _is_of_the_desktop(command):
        return _DESKTOP_PROGRAM
    if _PART_OF_A_DESKTOP.fullmatch(name):
        return "xdg-program"
    return "python" if _INTERPRETER.fullmatch(name) else "program" if name else "[N/A]"


def _is_of_the_desktop(command: str) -> bool:
    return short_name(command)[:_COMM_LENGTH] in _DESKTOP_PROGRAMS or _DRAWS_PAGES in command
