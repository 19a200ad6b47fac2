"""What decides how the stand-in starts and stops. Nothing here starts a node."""

import tempfile
import unittest
from pathlib import Path

from standin import checks, config, controllers, files, host, reset, snapshots
from standin.log import Fatal
from standin.memory import Memory


class Starting(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def load(self, server: str, *flags: str) -> config.Config:
        path = self.folder / "config.yaml"
        path.write_text(f"server: {server}\ndata-dir: {self.folder}\nprivate-registry: {path}.no\n")
        return config.load("rke2", "server", ["--config", str(path), *flags], {})

    def test_a_cluster_reset_is_refused_until_a_flag_empties_the_server(self) -> None:
        with self.assertRaisesRegex(Fatal, "server URL is set"):
            checks.check(self.load("https://lb:9345", "--cluster-reset"))
        checks.check(self.load("https://lb:9345", "--cluster-reset", "--server="))

    def test_the_flag_of_an_earlier_reset_stops_a_reset_but_no_restore(self) -> None:
        resetting = self.load("", "--cluster-reset")
        reset.check(resetting)
        files.write(reset.flag(resetting), "")
        with self.assertRaisesRegex(Fatal, "previously reset"):
            reset.check(resetting)
        restore = f"--cluster-reset-restore-path={self.folder}/config.yaml"
        reset.check(self.load("", "--cluster-reset", restore, "--token=secret"))

    def test_a_restore_needs_a_reset_a_token_and_a_local_file(self) -> None:
        restore = f"--cluster-reset-restore-path={self.folder}/missing"
        with self.assertRaisesRegex(Fatal, "--cluster-reset required"):
            checks.check(self.load("", restore))
        for flags, refusal in (
            ([], "please pass --token"),
            (["--token=secret", "--etcd-s3"], "looked for in S3"),
            (["--token=secret"], "snapshot path does not exist"),
        ):
            with self.subTest(refusal), self.assertRaisesRegex(Fatal, refusal):
                reset.check(self.load("", "--cluster-reset", restore, *flags))

    def test_a_snapshot_takes_the_servers_options_unless_their_own_names_undo_them(self) -> None:
        path = self.folder / "config.yaml"
        path.write_text("etcd-s3: true\netcd-snapshot-compress: true\n")

        def request(*flags: str) -> tuple[bool, bool]:
            loaded = config.load("k3s", "etcd-snapshot", ["--config", str(path), *flags], {})
            asked = snapshots.request_of(loaded)
            return asked["s3"], asked["compress"]

        self.assertEqual(request(), (True, True))
        undone = request("--etcd-s3=false", "--etcd-snapshot-compress=false")
        self.assertEqual(undone, (False, False))
        with self.assertRaisesRegex(Fatal, "two forms of the same flag"):
            request("--s3=false")

    def test_servers_are_remembered_only_under_the_same_server_url(self) -> None:
        Memory(self.load("https://a:9345")).keep(["10.0.0.1:9345", "[fd00::2]:9345"])
        self.assertEqual(Memory(self.load("https://a:9345")).recall(), ["10.0.0.1", "fd00::2"])
        self.assertEqual(Memory(self.load("https://b:9345")).recall(), [])

    def test_only_an_archive_of_the_programs_release_counts(self) -> None:
        (self.folder / "images.tar.zst").write_text("v1.34.3+rke2r1 amd64")
        (self.folder / "images.part").write_text("v1.34.3+rke2r2 amd64")
        self.assertTrue(host.has_images_of("v1.34.3+rke2r1", self.folder))
        self.assertFalse(host.has_images_of("v1.34.3+rke2r2", self.folder))

    def test_rke2_stops_its_own_pods_only_at_the_lower_case_word(self) -> None:
        for word, stops in {"true": True, "True": False, "false": False}.items():
            node = {"metadata": {"annotations": {"etcd.rke2.cattle.io/remove": word}}}
            with self.subTest(word):
                self.assertEqual(controllers.ends_own_pods(node), stops)
