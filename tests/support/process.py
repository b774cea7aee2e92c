"""A child process in a process group of its own, with its output in files."""

import contextlib
import os
import signal
import subprocess

from .timing import PATIENCE, eventually


class Process:
    def __init__(self, directory):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.popen = None

    def spawn(self, command, env=None, cwd=None):
        """Output is appended, so it survives a restart."""
        with open(self.directory / "stdout", "ab") as out, open(self.directory / "stderr", "ab") as err:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=env,
                cwd=cwd or self.directory,
                start_new_session=True,
            )

    def wait_until(self, ready):
        """Polls `ready()`, and fails at once with the output if the process exits first."""
        eventually(lambda: not self.running or ready(), timeout=2 * PATIENCE)
        assert self.running, f"exited with {self.popen.returncode}:\n{self.stdout}{self.stderr}"

    @property
    def pid(self):
        return self.popen.pid

    @property
    def running(self):
        return self.popen is not None and self.popen.poll() is None

    @property
    def stdout(self):
        return (self.directory / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.directory / "stderr").read_text(errors="replace")

    def signal(self, number):
        """Signals the first process only, not its children."""
        self.popen.send_signal(number)

    def wait(self, timeout=PATIENCE):
        return self.popen.wait(timeout)

    def stop(self):
        """SIGTERM; returns the exit code."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        """SIGKILL to the whole group."""
        if self.popen is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()

    def freeze(self):
        os.killpg(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self.pid, signal.SIGCONT)
