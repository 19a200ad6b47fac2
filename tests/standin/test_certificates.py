"""When the stand-in replaces a certificate."""

import tempfile
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

from standin import pki, rotation


class Certificates(unittest.TestCase):
    def setUp(self) -> None:
        self.data = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.authority = pki.Pair(self.data / "server/tls/server-ca")
        self.leaf = pki.Pair(self.data / "server/tls/etcd/client")
        pki.ensure_authority(self.authority, "test-ca")

    def after_a_start(self, *names: str) -> str:
        pki.ensure(self.authority, pki.Subject("etcd", names=names), self.leaf)
        return self.leaf.crt.read_text()

    def test_a_start_keeps_a_certificate_unless_it_ends_soon_or_lacks_a_name(self) -> None:
        first = self.after_a_start("a")
        self.assertEqual(self.after_a_start("a"), first)
        with mock.patch.object(pki, "_leaf_lifetime", return_value=timedelta(days=119)):
            short = self.after_a_start("a", "10.0.0.1")
        self.assertNotEqual(short, first)
        self.assertNotEqual(self.after_a_start("a", "10.0.0.1"), short)

    def test_a_rotation_takes_the_leaves_and_keeps_the_authorities(self) -> None:
        first = self.after_a_start()
        rotation.run("rke2", [f"--data-dir={self.data}"])
        self.assertTrue(self.authority.crt.exists() and self.authority.key.exists())
        self.assertTrue((self.data / "force-restart").exists())
        self.assertNotEqual(self.after_a_start(), first)
