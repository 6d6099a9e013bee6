"""The real `gpufleet` command in a real terminal."""

import contextlib
import os
import subprocess
import termios

from tests.support import needs
from tests.support.waiting import until


class Terminal:
    """Runs one command of a `Shell` as the leader of a session, as a terminal emulator would."""

    def __init__(self, shell, *arguments, size=(31, 101), **variables):
        self._keyboard, self._tty = os.openpty()
        os.set_blocking(self._keyboard, False)
        self.resize(*size)
        self._first_modes, self._screen, self._seen = termios.tcgetattr(self._tty), b"", 0
        # Tests that run in the background inherit ignored signals.
        leader = [needs.program("env"), "--default-signal", needs.program("setsid"), "--ctty"]
        self.popen = subprocess.Popen(
            [*leader, shell.program, *map(str, arguments)],
            env=shell.environment | {"TERM": "vt220"} | variables,
            cwd=shell.folder,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._tty),
        )

    @property
    def screen(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._keyboard, 2**16):
                self._screen += data
        return self._screen.decode(errors="replace")

    @property
    def is_raw(self):
        return not termios.tcgetattr(self._tty)[3] & (termios.ICANON | termios.ECHO | termios.ISIG)

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._keyboard, (rows, columns))

    def expect(self, text):
        """Waits for the text, after what was expected before."""
        until(lambda: text in self.screen[self._seen :] or self.popen.poll() is not None)
        screen = self.screen
        assert text in screen[self._seen :], f"It ended with {self.popen.returncode}:\n{screen}"
        self._seen = screen.index(text, self._seen) + len(text)

    def status(self):
        """Waits for its end, and checks that it has left the terminal as it found it."""
        until(lambda: self.screen is not None and self.popen.poll() is not None)
        assert termios.tcgetattr(self._tty) == self._first_modes
        assert "Traceback" not in self.screen, self.screen
        return self.popen.returncode

    def close_window(self):
        os.close(self._keyboard)
        self._keyboard = os.open(os.devnull, os.O_RDWR)

    def close(self):
        self.popen.kill()
        self.popen.wait()
        os.close(self._keyboard)
        os.close(self._tty)
