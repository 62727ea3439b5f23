"""TLS from both programs to the secure port of a real ZooKeeper."""

import concurrent.futures
import contextlib
import json
import os
import shlex
import shutil
import socket
import ssl
import threading
import unittest.mock
from pathlib import Path

from kazoo.client import KazooClient

from build_paths import PROGRAMS_DIR
from fleet import DATASET, HOST, get_agent_name, is_listening, run_fleet
from process_test_case import ProcessTestCase
from secure_zookeeper import (RecordingRelay, SecureZooKeeper, create_certificate,
                              create_dated_certificate, run_openssl)


def get_tls_flags(ca, client=None):
    identity = ["--zk-tls-cert", f"{client}.pem", "--zk-tls-key", f"{client}.key"] if client else []
    return ["--zk-tls-ca", f"{ca}.pem", *identity]


class TlsTest(ProcessTestCase):
    def setUp(self):
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))
        self.directory = self.fleet.directory
        self.ca = create_certificate(self.directory / "ca", is_ca=True)
        self.other_ca = create_certificate(self.directory / "other-ca", is_ca=True)
        self.client = create_certificate(self.directory / "client", self.ca)

    def start_zookeeper(self, protocol="TLSv1.2", names="DNS:localhost"):
        certificate = create_certificate(self.directory / "server", self.ca, names)
        return SecureZooKeeper(self.fleet, self.ca, certificate, protocol)

    def start_relay(self, port):
        return self.enterContext(contextlib.closing(RecordingRelay(port)))

    def set_environment(self, **variables):
        self.enterContext(unittest.mock.patch.dict(os.environ, variables))

    def enable_tls_by_environment(self):
        self.set_environment(LOCKSTEP_ZK_TLS_CA=f"{self.ca}.pem",
                             LOCKSTEP_ZK_TLS_CERT=f"{self.client}.pem",
                             LOCKSTEP_ZK_TLS_KEY=f"{self.client}.key")


class InvalidFiles(TlsTest):
    def test_both_programs_exit_2_with_the_file_and_the_cause(self):
        ca, client, directory = self.ca, self.client, self.directory
        expired = create_dated_certificate(directory / "expired", ca, 2001, 2002)
        future = create_dated_certificate(directory / "future", ca, 2101, 2102)
        readable = create_certificate(directory / "readable", ca)
        Path(f"{readable}.key").chmod(0o644)
        mismatched = create_certificate(directory / "mismatched", ca)
        shutil.copy(f"{client}.key", f"{mismatched}.key")
        encrypted = create_certificate(directory / "encrypted", ca)
        run_openssl("pkey", "-in", f"{client}.key", "-aes128", "-passout", "pass:secret",
                    "-out", f"{encrypted}.key")
        keyless = create_certificate(directory / "keyless", ca)
        Path(f"{keyless}.key").unlink()
        malformed = create_certificate(directory / "malformed", ca)
        Path(f"{malformed}.key").write_text("text")
        (directory / "truncated.pem").write_text(Path(f"{ca}.pem").read_text()[:200])
        (directory / "empty.pem").touch()

        cases = [
            (get_tls_flags(directory / "missing"), "missing.pem: No such file"),
            (get_tls_flags(directory / "empty"), "empty.pem contains no PEM certificate"),
            (get_tls_flags(directory / "truncated"), "truncated.pem is malformed"),
            (get_tls_flags(expired), "expired.pem expired at 2002-01-01 00:00:00 UTC"),
            (get_tls_flags(ca, expired), "expired.pem expired at 2002-01-01 00:00:00 UTC"),
            (get_tls_flags(ca, future), "future.pem is not valid until 2101-01-01"),
            (get_tls_flags(ca, readable), "readable.key is accessible to all users (mode 644)"),
            (get_tls_flags(ca, mismatched), "mismatched.key does not match the certificate"),
            (get_tls_flags(ca, encrypted), "encrypted.key is encrypted"),
            (get_tls_flags(ca, keyless), "keyless.key: No such file"),
            (get_tls_flags(ca, malformed), "malformed.key contains no valid PEM private key"),
            (get_tls_flags(ca, client)[2:], "client.pem needs --zk-tls-ca"),
            (get_tls_flags(ca, client)[:4], "client.pem needs --zk-tls-key"),
            (["--zk-tls-key", f"{client}.key"], "client.key needs --zk-tls-cert"),
            (["--zk-tls-ca", ""], "--zk-tls-ca: "),
        ]
        for index, (flags, expected_error) in enumerate(cases):
            with self.subTest(expected_error):
                result = self.fleet.try_lockstep("status", *flags)
                self.assertEqual(result.returncode, 2, result.stderr)
                self.assertIn(expected_error, result.stderr)
                self.fleet.start_agent(f"a{index}", "--service", "a", *flags)
                self.assertEqual(self.fleet.reap(get_agent_name(f"a{index}")), 2)
                self.assertIn(expected_error, self.fleet.read_log(get_agent_name(f"a{index}")))

    def test_dev_server_rejects_tls(self):
        result = self.fleet.try_lockstep("serve", "--dev", *get_tls_flags(self.ca))
        self.assertEqual(result.returncode, 2)
        self.assertIn("--dev has no TLS port", result.stderr)


class Handshakes(TlsTest):
    def start_tls_server(self, certificate):
        """Returns the port of a server that only does handshakes, and the SNI names it receives."""
        server_names = []
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(f"{certificate}.pem", f"{certificate}.key")
        context.sni_callback = lambda _socket, name, _context: server_names.append(name)
        listener = self.enterContext(socket.create_server((HOST, 0)))
        self.addCleanup(listener.shutdown, socket.SHUT_RDWR)

        def accept_connections():
            with contextlib.suppress(OSError):
                while True:
                    with listener.accept()[0] as connection, contextlib.suppress(OSError):
                        context.wrap_socket(connection, server_side=True).close()

        threading.Thread(target=accept_connections, daemon=True).start()
        return listener.getsockname()[1], server_names

    def check_failures(self, cases):
        """Each case is a server, TLS flags and the expected cause. They run concurrently."""
        with concurrent.futures.ThreadPoolExecutor(len(cases)) as executor:
            results = executor.map(
                lambda case: self.fleet.try_lockstep("status", "--zk", case[0], *case[1]), cases)
        for (server, _, expected_cause), result in zip(cases, results):
            with self.subTest(expected_cause):
                self.assertEqual(result.returncode, 3, result.stderr)
                self.assertIn(f"the TLS handshake with {server} failed: ", result.stderr)
                self.assertIn(expected_cause, result.stderr)

    def check_zookeeper_handshakes(self, protocol):
        zookeeper = self.start_zookeeper(protocol)
        server = f"localhost:{zookeeper.secure_port}"
        flags = get_tls_flags(self.ca, self.client)
        self.fleet.run_lockstep("status", "--zk", server, *flags)
        untrusted = create_certificate(self.directory / "untrusted", self.other_ca)
        self.check_failures([
            (server, get_tls_flags(self.other_ca, self.client),
             f"not issued by an authority in {self.other_ca}.pem"),
            (f"{HOST}:{zookeeper.secure_port}", flags, f"not valid for the host {HOST}"),
            (server, get_tls_flags(self.ca), "requests a client certificate"),
            (server, get_tls_flags(self.ca, untrusted), f"client certificate in {untrusted}.pem"),
            (f"localhost:{zookeeper.clear_text_port}", flags, "secureClientPort"),
        ])

    def test_tls_1_2_failures_name_the_server_and_the_cause(self):
        self.check_zookeeper_handshakes("TLSv1.2")

    def test_tls_1_3_failures_name_the_server_and_the_cause(self):
        self.check_zookeeper_handshakes("TLSv1.3")

    def test_server_certificate_is_verified_and_only_dns_names_are_sent_as_sni(self):
        expired_port, dns_names = self.start_tls_server(
            create_dated_certificate(self.directory / "expired", self.ca, 2001, 2002))
        misnamed = create_certificate(self.directory / "misnamed", self.ca, "DNS:zk.example")
        misnamed_port, _ = self.start_tls_server(misnamed)
        ip_port, ip_names = self.start_tls_server(misnamed)
        flags = get_tls_flags(self.ca)
        self.check_failures([
            (f"localhost:{expired_port}", flags, "certificate has expired"),
            (f"localhost:{misnamed_port}", flags, "not valid for the host localhost"),
            (f"{HOST}:{ip_port}", flags, f"not valid for the host {HOST}"),
        ])
        self.assertEqual(set(dns_names), {"localhost"})
        self.assertEqual(set(ip_names), {None})


class Sessions(TlsTest):
    def roll_out(self, version):
        source = self.directory / version
        source.mkdir()
        (source / "data").write_text(version)
        self.fleet.run_lockstep("rollout", DATASET, "--version", version, "--from", f"a={source}")
        self.assertEqual((self.fleet.get_current_link("a1") / "data").read_text(), version)

    def test_rollouts_hide_the_password_and_survive_a_restart_and_a_renewal(self):
        fleet, keys = self.fleet, self.directory / "keys"
        zookeeper = self.start_zookeeper()
        relay = self.start_relay(zookeeper.secure_port)
        fleet.zookeeper_address = f"localhost:{relay.port}/fleet"
        fleet.run_lockstep("access", "create", keys)
        passwords = [json.loads((keys / f"{role}.json").read_text())["password"].encode()
                     for role in ("operator", "agent")]
        self.set_environment(LOCKSTEP_ZK_AUTH_FILE=str(keys / "operator.json"))
        self.enable_tls_by_environment()
        fleet.run_lockstep("access", "protect")
        fleet.apply_spec({"services": {"a": {}}, "min_capacity": "0%"})
        fleet.start_coordinator("coordinator")

        # The agent's own certificate is rejected until it is replaced on disk.
        create_certificate(self.directory / "agent", self.other_ca)
        config_path = self.directory / "config.json"
        config_path.write_text(json.dumps({"zk_auth_file": "keys/agent.json",
                                           "zk_tls_cert": "agent.pem", "zk_tls_key": "agent.key"}))
        fleet.start_agent("a1", "--service", "a", "--config", config_path,
                          "--verify", f"{fleet.get_program_path('lockstep')} status")
        agent = get_agent_name("a1")
        fleet.wait_for_log(agent, f"the TLS handshake with localhost:{relay.port} failed")
        create_certificate(self.directory / "agent", self.ca)
        fleet.wait_for_agents()
        self.roll_out("T1")

        # An incomplete renewal does not prevent a reconnection.
        shutil.copy(f"{self.client}.pem", self.directory / "agent.pem")
        zookeeper.restart()
        fleet.wait_for_log(agent, "agent.key does not match the certificate")
        fleet.wait_for_log(agent, "connected to ZooKeeper", 2)
        self.roll_out("T2")

        self.assertTrue(relay.has_recorded(b"localhost"))  # SNI
        for clear_text in (*passwords, b"/fleet/lockstep"):
            self.assertFalse(relay.has_recorded(clear_text))
        # Shows that the recording would contain the password without TLS.
        clear_text_relay = self.start_relay(zookeeper.clear_text_port)
        self.set_environment(LOCKSTEP_ZK_TLS_CA="", LOCKSTEP_ZK_TLS_CERT="", LOCKSTEP_ZK_TLS_KEY="")
        fleet.run_lockstep("status", "--zk", f"{HOST}:{clear_text_relay.port}/fleet")
        self.assertTrue(clear_text_relay.has_recorded(passwords[0]))

    def test_the_suggested_protect_command_connects_with_tls(self):
        fleet, keys = self.fleet, self.directory / "keys"
        fleet.zookeeper_address = f"localhost:{self.start_zookeeper().secure_port}"
        shutil.copy(f"{self.ca}.pem", self.directory / "operator's ca.pem")
        flags = get_tls_flags(self.directory / "operator's ca", self.client)
        fleet.apply_spec({"services": {"a": {}}}, "--insecure", *flags)
        fleet.run_lockstep("access", "create", keys)
        status_command = ("status", "--zk-auth-file", keys / "operator.json", *flags)
        error = fleet.try_lockstep(*status_command).stderr
        self.assertIn("open to all", error)
        fleet.run_lockstep(*shlex.split(error.split("`")[1])[1:])
        fleet.run_lockstep(*status_command)
        self.assertIn("are protected", fleet.try_lockstep("status", *flags).stderr)

    def test_lock_survives_failover_and_ends_when_no_server_responds(self):
        fleet = self.fleet
        zookeeper = self.start_zookeeper(names=f"IP:{HOST}")
        relays = [self.start_relay(zookeeper.secure_port) for _ in range(2)]
        self.enable_tls_by_environment()
        fleet.run_lockstep("status", "--zk", f"{HOST}:{zookeeper.secure_port}")
        ports = [fleet.reserve_port(), *(relay.port for relay in relays)]
        fleet.zookeeper_address = ",".join(f"{HOST}:{port}" for port in ports)
        program = fleet.get_program_path("lockstep")
        os.mkfifo(self.directory / "fifo")

        relays[1].partition()
        fleet.start("lock", program, "lock", "job", "--session-timeout", "6s", "--", "sh", "-c",
                    f"{program} tree /locks && echo started && exec cat {self.directory}/fifo")
        fleet.wait_for_log("lock", "started")
        relays[0].partition()
        relays[1].heal()
        # Waits for longer than the session timeout, so the holder must have changed servers.
        result = fleet.try_lockstep("lock", "job", "--timeout", "8s", "--", "true")
        self.assertIn("did not get the lock job", result.stderr)

        relays[1].partition()
        self.assertEqual(fleet.reap("lock"), 3)
        self.assertIn("lost the lock job", fleet.read_log("lock"))

    def test_large_replies_and_a_tunnel(self):
        fleet = self.fleet
        zookeeper = self.start_zookeeper()
        client = KazooClient(f"{HOST}:{zookeeper.clear_text_port}")
        client.start()
        self.addCleanup(client.close)
        self.addCleanup(client.stop)
        names = [f"znode-{index}" for index in range(8)]
        for name in names:
            client.create(f"/data/{name}", os.urandom(450_000).hex().encode(), makepath=True)
        expected_output = fleet.run_lockstep("tree", "/data",
                                             "--zk", f"{HOST}:{zookeeper.clear_text_port}")
        self.assertIn(names[-1], expected_output)
        self.assertEqual(
            fleet.run_lockstep("tree", "/data", "--zk", f"localhost:{zookeeper.secure_port}",
                               *get_tls_flags(self.ca, self.client)), expected_output)

        tunnel_port = fleet.reserve_port()
        (self.directory / "tunnel.cfg").write_text(
            f"listen tunnel\n mode tcp\n bind {HOST}:{tunnel_port}\n"
            f" server zookeeper {HOST}:{zookeeper.secure_port} ssl crt {self.client}.pem"
            f" verify required ca-file {self.ca}.pem verifyhost localhost\n")
        with open(f"{self.client}.pem", "a") as certificate_file:
            certificate_file.write(Path(f"{self.client}.key").read_text())
        fleet.start("tunnel", "/usr/sbin/haproxy", "-db", "-f", self.directory / "tunnel.cfg")
        fleet.wait_until(lambda: is_listening(tunnel_port), "the tunnel listens")
        self.assertEqual(fleet.run_lockstep("tree", "/data", "--zk", f"{HOST}:{tunnel_port}"),
                         expected_output)
