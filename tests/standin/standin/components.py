"""Runs the real Kubernetes programs, and restarts them when they exit.

k3s embeds them all, so they die with it. RKE2's control plane is static pods, which outlive it:
those are left running, and the next start adopts each one whose settings are unchanged.
"""

import contextlib
import functools
import hashlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from . import files, host, log
from .config import Config
from .tasks import spawn

LAYERS = Path("/var/lib/lab/layers")
_LOGS = Path("/var/log/standin")
_PODS = host.RUN / "pods"


@functools.cache
def _kubernetes_version() -> str:
    return subprocess.check_output(["/usr/bin/kubelet", "--version"], text=True).split()[-1]


def version_flag(version: str) -> dict[str, str]:
    """Makes a component report the distro's version. It agrees only if the release is its own."""
    return {"version": version} if version.split("+")[0] == _kubernetes_version() else {}


def program(name: str) -> str:
    for path in LAYERS.glob(f"*/usr/local/bin/{name}"):
        return str(path)
    raise log.Fatal(f"standin: there is no {name} under {LAYERS}")


class Component:
    def __init__(self, name: str, outlives: bool = False, log_file: Path | None = None) -> None:
        self._name = name
        self._outlives = outlives
        self._log_file = log_file or _LOGS / f"{name}.log"
        self._record = _PODS / name
        self._stopped = threading.Event()
        self._child: subprocess.Popen[bytes] | None = None

    @classmethod
    def of_control_plane(cls, config: Config, name: str) -> "Component":
        return cls(name, outlives=config.is_rke2)

    def start(
        self,
        command: list[str],
        identity: str = "",
        first_flags: Sequence[str] = (),
        on_exit: Callable[[str], None] = lambda _: None,
        pause: float = 1,
    ) -> None:
        """A change of `command` or `identity` replaces a survivor; one of `first_flags` does not.

        `on_exit` gets the end of the component's log.
        """
        fingerprint = hashlib.sha256(repr((command, identity)).encode()).hexdigest()
        # RKE2 is not ready while a pod of an earlier start still answers.
        if self._survivor() and self._record.read_text().split()[1] != fingerprint:
            self._end_survivor()

        def keep() -> None:
            while self._survivor():
                time.sleep(0.5)
            while not self._stopped.is_set():
                ending = self._run([*command, *first_flags], fingerprint)
                if not self._stopped.is_set():
                    last_line = ending.strip().rpartition("\n")[2]
                    log.warning(f"{self._name} exited; {self._log_file} ends: {last_line[-400:]}")
                    on_exit(ending)
                    self._stopped.wait(pause)

        spawn(keep)

    def stop(self) -> None:
        self._stopped.set()
        if self._child:
            self._child.kill()
        self._end_survivor()

    def finish(self) -> None:
        """Like `stop`, but lets the program end by itself."""
        self._stopped.set()
        if self._child:
            self._child.terminate()
            self._child.wait()

    def _run(self, command: list[str], fingerprint: str) -> str:
        environment = {key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}
        tether = [] if self._outlives else ["setpriv", "--pdeathsig", "KILL"]
        self._log_file.parent.mkdir(parents=True, exist_ok=True)
        with self._log_file.open("ab+") as output:
            start = output.tell()
            self._child = subprocess.Popen(
                tether + command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )
            if self._outlives:
                files.write(self._record, f"{self._child.pid} {fingerprint}\n")
            self._child.wait()
            output.seek(max(start, output.seek(0, os.SEEK_END) - 65536))
            return output.read().decode(errors="replace")

    def _survivor(self) -> int | None:
        """The recorded process, if it still runs this component."""
        with contextlib.suppress(OSError):
            pid = int(self._record.read_text().split()[0])
            if Path(f"/proc/{pid}/exe").readlink().name == self._name:
                return pid
        return None

    def _end_survivor(self) -> None:
        while pid := self._survivor():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            time.sleep(0.1)
