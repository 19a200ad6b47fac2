"""Decides how a server gets its datastore, and founds, joins, resumes or borrows it."""

import secrets
import time
from collections.abc import Callable
from enum import Enum

from . import addresses, components, files, host, https, log
from .components import Component
from .config import Config, component_flags
from .etcd import LOCAL, Etcd, Member
from .log import Failure, Fatal
from .relay import Balancer, Endpoint
from .tasks import repeat, retry
from .vault import Vault

# A private etcd on other ports plays SQLite, so that nothing answers where etcd would.
_LONE_URL = "https://127.0.0.1:2399"
_LONE_PEER_URL = "https://127.0.0.1:2398"
_LEARNER_PATIENCE_SECONDS = 300
_REMOVED = "the member has been permanently removed from the cluster"


class Start(Enum):
    FOUND = "initializing"
    JOIN = "not yet initialized"
    RESUME = "bootstrap already complete and initialized"
    RESET = "being reset"
    BORROW = "disabled on this node"
    LONE = "not in use; this server stands alone on SQLite"


def choose(config: Config) -> Start:
    folder = config.data / "server/db/etcd"
    if config.on("disable-etcd"):
        return Start.BORROW if config.text("server") else Start.LONE
    if (folder / "tombstone").exists():
        log.info("tombstone file has been detected, removing data dir to rejoin the cluster")
        folder.rename(f"{folder}-old-{time.time():.0f}")
    if (folder / "member/wal").is_dir():
        return Start.RESUME
    if config.text("server"):
        return Start.JOIN
    return Start.FOUND if config.is_rke2 or config.on("cluster-init") else Start.LONE


class Datastore:
    def __init__(
        self, config: Config, vault: Vault, start: Start, address: str, loopback: str
    ) -> None:
        self._config = config
        self._vault = vault
        self._folder = config.data / "server/db/etcd"
        self._sqlite = config.data / "server/db/state.db"
        self._metrics_url = addresses.url(loopback, 2381, "http")
        self._peer_url = addresses.url(address, 2380)
        self._process = Component.of_control_plane(config, "etcd")
        self.start = start
        self.address = address
        self.etcd = Etcd(vault, _LONE_URL if start is Start.LONE else LOCAL)
        self.is_member = start not in (Start.LONE, Start.BORROW)
        self.name = "sqlite"
        if self.is_member:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            fresh = f"{host.plain_name(config)}-{secrets.token_hex(4)}"
            self.name = files.read_or_create(self._folder / "name", fresh)

    def run(self, sponsor: https.Client | None, on_removal: Callable[[], None]) -> None:
        """Returns once the datastore can be used. `sponsor` is the supervisor at `server:`."""
        peers = {self.name: self._peer_url}
        if sponsor and self.start is Start.BORROW:
            self._borrow(sponsor)
            return
        if sponsor and self.start is Start.JOIN:
            waiting = "Waiting for other members to finish joining etcd cluster"
            members = retry(waiting, lambda: self._enter(sponsor), 1)
            peers = {self._name_of(member): member.peer_url for member in members}
        if self.start is Start.FOUND and (self._sqlite / "member").exists():
            log.info("Migrating content from sqlite to etcd")
            (self._sqlite / "member").rename(self._folder / "member")
            self._sqlite.rename(f"{self._sqlite}.migrated")
        self._launch(peers, on_removal)
        if self.start is Start.RESET:
            retry("Waiting for etcd to have one member", self._take_only_member)
        retry("Failed to test etcd connection", self._check_voter)
        log.info("ETCD server is now running")
        if self.is_member:
            first_seen: dict[int, float] = {}
            repeat("Unable to promote learners", lambda: self._promote(first_seen), 0.7)

    def stop(self) -> None:
        self._process.stop()

    def finish(self) -> None:
        """Stops etcd, and gives it the time to write all that it has applied to its database."""
        self._process.finish()

    def _take_only_member(self) -> None:
        members = self.etcd.members()
        if len(members) > 1:
            raise Failure("etcd still has more than one member")
        if members[0].peer_url != self._peer_url:
            self.etcd.move(members[0], self._peer_url)

    def _members_at(self, sponsor: https.Client) -> list[Member]:
        answer = sponsor.json(f"/v1-{self._config.program}/standin-members")
        return [Member.from_json(member) for member in answer["members"]]

    def _borrow(self, sponsor: https.Client) -> None:
        def voters(members: list[Member]) -> list[Endpoint]:
            return [(member.address, 2379) for member in members if not member.is_learner]

        def follow() -> None:
            balancer.backends = voters(self.etcd.members())

        self._process.stop()
        waiting = "Waiting to retrieve etcd cluster member list"
        balancer = Balancer(2379, voters(retry(waiting, lambda: self._members_at(sponsor), 1)))
        repeat(waiting, follow, 3)

    def _name_of(self, member: Member) -> str:
        """A member that has never started has no name, and is known by its address."""
        unstarted = self.name if member.peer_url == self._peer_url else f"{member.id:x}"
        return member.name or unstarted

    def _enter(self, sponsor: https.Client) -> list[Member]:
        members = self._members_at(sponsor)
        node = host.plain_name(self._config)
        if any(m.name != self.name and m.name.rpartition("-")[0] == node for m in members):
            (self._folder / "name").unlink()
            raise Fatal(
                "etcd cluster join failed: duplicate node name found, "
                "please use a unique name for this node"
            )
        if any(self._name_of(member) == self.name for member in members):
            return members
        failure = Failure("no voting member has a client URL")
        for url in (url for m in members if not m.is_learner for url in m.client_urls):
            try:
                return Etcd(self._vault, url).add_learner(self._peer_url)
            except Failure as refusal:
                failure = refusal
                if refusal.status:
                    break
        if "too many learner" in str(failure) or any(member.is_learner for member in members):
            log.warning("standin: second learner refused")
        elif "already exists" in str(failure):
            raise Fatal(f"etcd cluster join failed: {failure}")
        raise failure

    def _launch(self, peers: dict[str, str], on_removal: Callable[[], None]) -> None:
        def on_exit(log_ending: str) -> None:
            if _REMOVED in log_ending:
                log.warning("this node has been removed from the etcd cluster")
                if not self._config.is_rke2:
                    files.write(self._folder / "tombstone", "")
                self._process.stop()
                on_removal()

        flags = component_flags(self._flags(), self._config.items("etcd-arg"))
        if self.start is Start.RESET:
            flags.append("--force-new-cluster")
        cluster = ",".join(f"{name}={url}" for name, url in peers.items())
        state = "existing" if self.start is Start.JOIN else "new"
        self._process.start(
            [components.program("etcd"), *flags],
            identity=self._vault.etcd_ca.crt.read_text(),
            first_flags=[f"--initial-cluster={cluster}", f"--initial-cluster-state={state}"],
            on_exit=on_exit,
        )

    def _flags(self) -> dict[str, object]:
        vault = self._vault
        client_url = addresses.url(self.address, 2379)
        metrics = self._metrics_url
        if self._config.on("etcd-expose-metrics"):
            metrics += "," + addresses.url(self.address, 2381, "http")
        shared = {
            "data-dir": self._folder,
            "listen-client-urls": f"{LOCAL},{client_url}",
            "listen-peer-urls": self._peer_url,
            "listen-metrics-urls": metrics,
        }
        lone = {
            "data-dir": self._sqlite,
            "listen-client-urls": _LONE_URL,
            "listen-peer-urls": _LONE_PEER_URL,
        }
        return {
            **(shared if self.is_member else lone),
            "name": self.name,
            "advertise-client-urls": client_url,
            "initial-advertise-peer-urls": self._peer_url,
            "cert-file": vault.etcd_serving.crt,
            "key-file": vault.etcd_serving.key,
            "trusted-ca-file": vault.etcd_ca.crt,
            "client-cert-auth": "true",
            "peer-cert-file": vault.etcd_peer.crt,
            "peer-key-file": vault.etcd_peer.key,
            "peer-trusted-ca-file": vault.peer_ca.crt,
            "peer-client-cert-auth": "true",
            "heartbeat-interval": 200,
            "election-timeout": 2000,
        }

    def _check_voter(self) -> None:
        found = {member.name: member.peer_url for member in self.etcd.members()}
        if found.get(self.name) != self._peer_url:
            raise Failure(
                "this server is not a member of the etcd cluster. "
                f"Found {found}, expect: {self.name}={self._peer_url}"
            )

    def _promote(self, first_seen: dict[int, float]) -> None:
        if not self.etcd.leads():
            return
        for learner in (member for member in self.etcd.members() if member.is_learner):
            since = first_seen.setdefault(learner.id, time.monotonic())
            if time.monotonic() - since > _LEARNER_PATIENCE_SECONDS:
                self.etcd.remove(learner)
                log.warning(f"Removed learner {learner.name} from etcd cluster")
            elif learner.name:
                self.etcd.promote(learner)
                log.info(f"Promoted learner {learner.name}")
