"""The command line of both programs.

Commands import their modules late, so that `--version` needs only the standard library.
"""

import hashlib
import os
import signal
import sys
from pathlib import Path

from . import log

_TOOLS = ("kubectl", "ctr")


def main(program: str, version: str) -> None:
    arguments = sys.argv[1:]
    # k3s's install script links these names to the program.
    if (called_as := Path(sys.argv[0]).name) in _TOOLS:
        arguments.insert(0, called_as)
    try:
        match arguments:
            case ["--version" | "-v"]:
                commit = hashlib.sha1(version.encode()).hexdigest()[
                    : 40 if program == "rke2" else 8
                ]
                print(f"{program} version {version} ({commit})\ngo version go1.24.11")
            case ["server" | "agent" as role, *flags]:
                _run_node(program, version, role, flags)
            case ["token", "create" | "delete" as action, *rest]:
                from . import bootstrap_tokens

                bootstrap_tokens.run(program, action, rest)
            case ["etcd-snapshot", "save", *flags]:
                from . import snapshots

                snapshots.run(program, flags)
            case ["certificate", "rotate", *flags]:
                from . import rotation

                rotation.run(program, flags)
            case [tool, *rest] if tool in _TOOLS and program == "k3s":
                _run_tool(tool, rest)
            case _:
                raise log.Fatal(f"standin: `{' '.join([program, *arguments[:1]])}` is not imitated")
    except log.Fatal as error:
        log.die(str(error))


def _run_tool(tool: str, arguments: list[str]) -> None:
    if Path("/etc/rancher/k3s/k3s.yaml").exists():
        os.environ.setdefault("KUBECONFIG", "/etc/rancher/k3s/k3s.yaml")
    os.environ.setdefault("CONTAINERD_NAMESPACE", "k8s.io")
    os.execv(f"/usr/bin/{tool}", [tool, *arguments])


def _run_node(program: str, version: str, role: str, flags: list[str]) -> None:
    if not Path("/var/lib/lab/layers").is_dir():
        raise log.Fatal("standin: this program changes its machine, so it runs only in a lab's")
    from . import agent, checks, config, host, reset, server

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    host.record_environment()
    settings = config.load(program, role, flags, os.environ)
    checks.check(settings)
    log.info(f"Starting {program} {role} {version}")
    if settings.on("cluster-reset"):
        reset.run(settings, version)
        return
    (server.run if role == "server" else agent.run)(settings, version)
    while True:
        signal.pause()
