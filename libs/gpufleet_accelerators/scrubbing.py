"""Replaces what would identify a host or a person in a capture, the same way wherever it occurs."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet_accelerators.nvidia import compute_apps
from gpufleet_accelerators.replay import Manifest
from gpufleet_accelerators.use import processes, programs

HOSTNAME = "captured-host"
USER = "user"
_UID = 1000
# The check of the fabric looks for these processes.
_KNOWN_BY_NAME = ("nv-fabricmanage", "systemd", "init")
_ADDRESS = "198.51.100.1"
_ID_NAME = r"(?:serial\w*(?: number)?|unique_id|hive_id|board_id|asic_id\w*|[ug]uid|pdi|hardware_id)"
_LABELLED_ID = re.compile(rf"(?i){_ID_NAME}[\"' \t:=>]+((?=[\w-]*[0-9])[\w-]{{6,}})")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NUMBER = re.compile(r"(?i)(?<![0-9a-z])(0x)?([0-9a-f]{6,32})(?![0-9a-z])")
_HOME = re.compile(r"(?<![\w.-])((?:home|Users)/)(?!kubernetes/)([^/\s\"'<]+)")
_XML_NAME = re.compile(r"(<process_name>)([^<]*)")
_PERSONAL = {
    _HOME: rf"\g<1>{USER}",
    re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@[\w.-]+"): f"{USER}@{HOSTNAME}",
    re.compile(r"(?i)(\"host_?name\"\s*:\s*\")[^\"]*"): rf"\g<1>{HOSTNAME}",
    re.compile(r"(pid=[^,]*, name=)[^,\n]*"): r"\g<1>program",
    re.compile(r'("command"\s*:\s*")(?:[^"\\]|\\.)*'): r"\g<1>program",
    re.compile(r"(?s)(\| Processes:).*"): r"\g<1>",
    re.compile(r"(?<![\w.])(?:10\.[0-9]+|172\.(?:1[6-9]|2[0-9]|3[01])|192\.168)(?:\.[0-9]+){2}\b"): _ADDRESS,
    re.compile(r"(?i)\b[0-9a-f]{2}(?::[0-9a-f]{2}){5}\b"): "00:00:5e:00:53:00",
}
# The bits of a Tenstorrent board's id above these name its model.
_BOARD_SERIAL_BITS = 36


class Scrubber:
    """Replaces one host's names, addresses and hardware ids with consistent stand-ins."""

    def __init__(
        self, info: InstanceInfo, texts: Mapping[str, str], manifest: Manifest, users: Iterable[str]
    ) -> None:
        self._salt = os.urandom(16)
        self._addresses = list(info.addresses)
        boards = {accelerator.board_id for accelerator in info.accelerators}
        ids = boards | {accelerator.hardware_id for accelerator in info.accelerators}
        ids |= {text for path, text in texts.items() if re.search(rf"(?i){_ID_NAME}$", path)}
        printed = [output[stream] for output in manifest.outputs.values() for stream in ("stdout", "stderr")]
        for text in (*texts.values(), *printed):
            ids.update(_LABELLED_ID.findall(text))
        ids = {identifier for identifier in ids if len(identifier) >= 6 and not _UUID.search(identifier)}
        self._numbers = {
            number for identifier in ids for number in _as_numbers(identifier) if number >= 2**16
        }
        self._boards = {number for board in boards for number in _as_numbers(board)}
        self._words = {
            identifier: self._look_alike(identifier) for identifier in ids if not _as_numbers(identifier)
        }
        # A host named `nvidia` tells nothing, and replacing that word would spoil the capture.
        technical = (
            " ".join(f"{accelerator.vendor} {accelerator.product}" for accelerator in info.accelerators)
            + f" {info.os} root"
        )
        at_home = (match[2] for text in printed for match in _HOME.finditer(text))
        logins = (os.environ.get("USER"), os.environ.get("SUDO_USER"))
        names = dict.fromkeys((*users, *logins, *itertools.islice(at_home, 100)), USER)
        names |= dict.fromkeys((info.hostname, info.hostname.partition(".")[0]), HOSTNAME)
        self._names = {
            name: stand_in for name, stand_in in names.items() if name and name not in technical.split()
        }

    def file(self, path: str, text: str) -> str:
        if re.fullmatch(r"proc/[0-9]+/comm", path):
            return text if text in _KNOWN_BY_NAME else programs.anonymous(text)
        if re.fullmatch(r"proc/[0-9]+/status", path):
            uid = processes.UID.search(text)
            return f"Uid:\t{_UID if int(uid[1]) else 0}" if uid else ""
        match path.replace("proc/1/net/", "proc/net/"):
            case "proc/sys/kernel/hostname" | "etc/hostname":
                return HOSTNAME
            case "proc/net/fib_trie":
                count = sum("." in address for address in self._addresses)
                return "\n".join(f"|-- 198.51.100.{n + 1}\n   /32 host LOCAL" for n in range(count))
            case "proc/net/if_inet6":
                count = sum(":" in address for address in self._addresses)
                return "\n".join(f"20010db8{n + 1:024x} 02 40 00 80 eth0" for n in range(count))
            case "etc/passwd":
                return f"root:x:0:0:::\n{USER}:x:{_UID}:{_UID}:::"
            case "proc/net/route" | "etc/wsl.conf":
                return ""
        # Text in sysfs names nobody, so only its ids are replaced. A host may be called `amdgpu`, after all.
        return self._ids(text) if path.startswith("sys/") else self.text(text)

    def path(self, path: str) -> str:
        return self._ids(_HOME.sub(rf"\g<1>{USER}", path))

    def data(self, value: Any) -> Any:
        """Every string among the values of parsed JSON."""
        if isinstance(value, dict):
            return {key: self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.data, value))
        return self.text(value) if isinstance(value, str) else value

    def text(self, text: str) -> str:
        text = compute_apps.ROW.sub(_anonymous_row, text)
        text = _XML_NAME.sub(lambda name: name[1] + programs.anonymous(name[2]), text)
        for pattern, stand_in in _PERSONAL.items():
            text = pattern.sub(stand_in, text)
        for name in sorted(self._names, key=len, reverse=True):
            # A host may be called `gpu`, and that is also a tag in XML and a key in JSON.
            alone = rf'(?<![\w<-])(?<!</){re.escape(name)}(?![\w-]|"\s*:)'
            domain = r"(?:\.[a-z][\w-]*)*" if self._names[name] == HOSTNAME else ""
            text = re.sub(alone + domain, self._names[name], text)
        for address in self._addresses:
            text = re.sub(rf"(?<![\w.]){re.escape(address)}(?!\w)", _ADDRESS, text)
        return self._ids(text)

    def _ids(self, text: str) -> str:
        for word in sorted(self._words, key=len, reverse=True):
            if word in text:
                text = re.sub(rf"(?<![\w-]){re.escape(word)}(?![\w-])", self._words[word], text)
        return _NUMBER.sub(self._number, _UUID.sub(self._uuid, text))

    def _uuid(self, match: re.Match[str]) -> str:
        digits = iter(self._digest(match[0].lower()))
        return "".join("-" if character == "-" else next(digits) for character in match[0])

    def _number(self, match: re.Match[str]) -> str:
        """Replaces a numeric id.

        The kernel writes an id in both decimal and hex, and the two must still agree.
        """
        prefix, digits = match[1] or "", match[2]
        if digits.isdigit() and digits[0] != "0" and not prefix and int(digits) in self._numbers:
            return str(self._other_number(int(digits)))
        if int(digits, 16) in self._numbers:
            other = f"{self._other_number(int(digits, 16)):0{len(digits)}x}"
            return prefix + (other.upper() if digits.isupper() else other)
        return match[0]

    def _other_number(self, number: int) -> int:
        bits = _BOARD_SERIAL_BITS if number in self._boards else number.bit_length() - 1
        return number >> bits << bits | int(self._digest(str(number)), 16) % (1 << bits)

    def _look_alike(self, word: str) -> str:
        digits = iter(self._digest(word).upper() * (len(word) // 64 + 1))
        kind = word[:4] if word.startswith(("GPU-", "MIG-")) else ""
        return kind + re.sub(r"[^\W_]", lambda _: next(digits), word.removeprefix(kind))

    def _digest(self, text: str) -> str:
        return hashlib.sha256(self._salt + text.encode()).hexdigest()


def _anonymous_row(row: re.Match[str]) -> str:
    return f"{row[0][: row.start('name') - row.start()]} {programs.anonymous(row['name'].strip())}"


def _as_numbers(text: str) -> list[int]:
    """The numbers that an id could mean."""
    match = _NUMBER.fullmatch(text)
    if not match:
        return []
    return [int(match[2], 16), *([int(match[2])] if match[2].isdigit() and not match[1] else [])]
