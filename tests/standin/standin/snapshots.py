"""`etcd-snapshot save`: the command, and the supervisor's route that does its work."""

import os
import subprocess
import threading
import time
import zipfile
from pathlib import Path
from typing import Any

from . import components, joining, keys, log, tokens
from .config import Config, load
from .etcd import LOCAL
from .https import Client
from .log import Failure, Fatal
from .vault import Vault

ROUTE = "/db/snapshot"
_TIMEOUT_SECONDS = 120
_saving = threading.Lock()


def request_of(config: Config) -> dict[str, Any]:
    """What the command asks of the supervisor. An option may have only one of its two names."""
    for short, long in keys.SNAPSHOT_ALIASES.items():
        if config.has(short) and config.has(long):
            raise Fatal(f"Cannot use two forms of the same flag: {long} {short}")
    return {
        "name": config.text("name", "on-demand"),
        "dir": config.text("dir") or config.text("etcd-snapshot-dir"),
        "compress": config.on("snapshot-compress") or config.on("etcd-snapshot-compress"),
        "s3": config.on("s3") or config.on("etcd-s3"),
    }


def run(program: str, arguments: list[str]) -> None:
    """It succeeds even if the supervisor reports that no file was made."""
    config = load(program, "etcd-snapshot", arguments, os.environ)
    request = request_of(config)
    url = config.text("etcd-server", f"https://127.0.0.1:{config.supervisor_port}")
    try:
        text = config.text("etcd-token") or (config.data / "server/token").read_text().strip()
        token = tokens.parse(text)
        server = joining.trust(url, token).log_in(token, "server")
        patient = Client(server.url, server.tls, server.headers, _TIMEOUT_SECONDS)
        answer = patient.json(ROUTE, "POST", request)
    except (Failure, OSError) as error:
        raise Fatal(f"see server log for details: {error}") from error
    for name in answer["created"]:
        log.info(f"Snapshot {name} saved.")


def save(config: Config, vault: Vault, node: str, request: dict[str, Any]) -> dict[str, list[str]]:
    if request["s3"]:
        raise Failure("standin: S3 is not imitated", 400)
    default = config.data / "server/db/snapshots"
    folder = Path(request["dir"] or default)
    if folder == default:
        folder.mkdir(mode=0o700, exist_ok=True)
    if not folder.is_dir():
        raise Failure(f"failed to get etcd-snapshot-dir: {folder} is not a directory", 500)
    if not _saving.acquire(blocking=False):
        raise Failure("snapshot save already in progress", 500)
    try:
        path = folder / f"{request['name']}-{node}-{time.time():.0f}"
        if not _download(vault, path):
            return {"created": []}
        if request["compress"]:
            path = _compress(path)
        return {"created": [path.name]}
    finally:
        _saving.release()


def _download(vault: Vault, path: Path) -> bool:
    command = [components.program("etcdctl"), f"--endpoints={LOCAL}"]
    command += [f"--cacert={vault.etcd_ca.crt}"]
    command += [f"--cert={vault.etcd_client.crt}", f"--key={vault.etcd_client.key}"]
    command += [f"--command-timeout={_TIMEOUT_SECONDS}s", "snapshot", "save", str(path)]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    if ran.returncode:
        log.error(f"Failed to take etcd snapshot: {ran.stderr.strip()[-400:]}")
    return ran.returncode == 0


def _compress(path: Path) -> Path:
    zipped = Path(f"{path}.zip")
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, path.name)
    path.unlink()
    return zipped
