"""The real `gpufleet` command, as a user runs it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.ports import free_address
from tests.support.waiting import until

GPUFLEET = str(Path(sys.executable).with_name("gpufleet"))


class Process:
    def __init__(self, command, environment, prefix):
        self._out, self._err = prefix.with_suffix(".out"), prefix.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.popen = subprocess.Popen(command, env=environment, stdout=out, stderr=err, cwd=prefix.parent)

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def logs(self):
        return [json.loads(line) for line in self.stderr.splitlines(keepends=True) if line.endswith("\n")]

    @property
    def address(self):
        self.wait_for('"event": "listening"')
        return until(lambda: [log for log in self.logs if log["event"] == "listening"])[0]["address"]

    def wait_for(self, text):
        until(lambda: text in self.stdout + self.stderr or self.popen.poll() is not None)
        output = self.stdout + self.stderr
        assert text in output, f"It ended with {self.popen.returncode} and never printed {text!r}:\n{output}"

    def stop(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
        return self.popen.wait(60)


class Shell:
    """Runs commands with a state folder of their own, and never against the default ports."""

    def __init__(self, folder):
        self.folder = folder
        self.state_dir = folder / "state"
        self.program = GPUFLEET
        self.environment = {name: value for name, value in os.environ.items() if "GPUFLEET" not in name}
        self.environment |= {"GPUFLEET_STATE_DIR": str(self.state_dir), "GPUFLEET_SERVER": free_address()}
        self.environment["TMPDIR"] = str(folder)
        self._processes = []

    def run(self, *arguments, status=0, **variables):
        done = subprocess.run(
            [self.program, *map(str, arguments)],
            env=self.environment | variables,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "-o", "json", **options).stdout)

    def start(self, *arguments):
        prefix = self.folder / f"process-{len(self._processes)}"
        self._processes.append(Process([self.program, *map(str, arguments)], self.environment, prefix))
        return self._processes[-1]

    def inventory(self, *arguments, listen=None):
        process = self.start("inventory", "--listen", listen or free_address(), *arguments)
        self.environment["GPUFLEET_SERVER"] = process.address
        return process

    def shim(self, root, *arguments, listen=None):
        state_dir = self.folder / f"shim-{root.name}"
        return self.start(
            "shim", "--root", root, "--state-dir", state_dir, "--listen", listen or free_address(), *arguments
        )

    def up(self, *arguments):
        anywhere = ("--listen", "127.0.0.1:0", "--server", "127.0.0.1:0", "--shim-listen", "127.0.0.1:0")
        process = self.start("up", *anywhere, *arguments)
        process.wait_for("Ctrl-C")
        process.places = dict(line.split() for line in process.stdout.splitlines() if len(line.split()) == 2)
        self.environment["GPUFLEET_SERVER"] = process.places["Inventory"]
        return process

    def close(self):
        for process in self._processes:
            process.popen.kill()
            process.popen.wait()
