"""Certificates, a ZooKeeper server with a secure port, and a relay that records its traffic."""

import contextlib
import socket
import ssl
import subprocess
from pathlib import Path

from ensemble import CLASS_PATH
from fleet import HOST
from relay import Relay

NETTY_JARS = [f"/usr/share/java/netty-{name}.jar"
              for name in ("codec", "resolver", "transport-native-unix-common")]


def run_openssl(*arguments):
    subprocess.run(["openssl", *map(str, arguments)], check=True, capture_output=True)


def create_certificate(path, issuer=None, names="DNS:localhost", is_ca=False):
    """Writes `path`.pem and `path`.key. `issuer` is another such path; None means self-signed."""
    signing_flags = ["-CA", f"{issuer}.pem", "-CAkey", f"{issuer}.key"] if issuer else []
    run_openssl("req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes",
                "-days", 2, "-subj", f"/CN={path.name}", *signing_flags,
                "-addext", f"subjectAltName={names}",
                "-addext", f"basicConstraints=critical,CA:{'TRUE' if is_ca else 'FALSE'}",
                "-keyout", f"{path}.key", "-out", f"{path}.pem")
    return path


def create_dated_certificate(path, issuer, start_year, end_year):
    """Like create_certificate(), with a validity period from `start_year` to `end_year`."""
    create_certificate(path, issuer)
    Path(f"{path}.index").touch()
    Path(f"{path}.cnf").write_text(
        f"[ca]\ndefault_ca=test\n[test]\ndatabase={path}.index\nserial={path}.serial\n"
        "default_md=sha256\npolicy=policy\n[policy]\ncommonName=supplied\n")
    run_openssl("req", "-new", "-key", f"{path}.key", "-subj", "/CN=localhost",
                "-out", f"{path}.csr")
    run_openssl("ca", "-batch", "-notext", "-rand_serial", "-config", f"{path}.cnf",
                "-cert", f"{issuer}.pem", "-keyfile", f"{issuer}.key", "-outdir", path.parent,
                "-startdate", f"{start_year}0101000000Z", "-enddate", f"{end_year}0101000000Z",
                "-in", f"{path}.csr", "-out", f"{path}.pem")
    return path


class SecureZooKeeper:
    """Requires a client certificate from `ca` on `secure_port`. Also has a clear-text port."""

    def __init__(self, fleet, ca, certificate, protocol):
        self._fleet = fleet
        self._tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls_context.load_verify_locations(f"{ca}.pem")
        self._tls_context.check_hostname = False
        self._tls_context.load_cert_chain(f"{certificate}.pem", f"{certificate}.key")
        self.secure_port = fleet.reserve_port()
        self.clear_text_port = fleet.reserve_port()
        directory = fleet.directory / "zookeeper"
        directory.mkdir()
        (directory / "hosts").write_text(f"{HOST} localhost {socket.gethostname()}\n")
        (directory / "keystore.pem").write_text(
            Path(f"{certificate}.key").read_text() + Path(f"{certificate}.pem").read_text())
        (directory / "zoo.cfg").write_text("\n".join([
            "tickTime=500", "maxSessionTimeout=60000", f"dataDir={directory}", "maxClientCnxns=0",
            "admin.enableServer=false", "4lw.commands.whitelist=srvr",
            f"clientPortAddress={HOST}", f"clientPort={self.clear_text_port}",
            f"secureClientPortAddress={HOST}", f"secureClientPort={self.secure_port}",
            "serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory",
            f"ssl.keyStore.location={directory / 'keystore.pem'}",
            f"ssl.trustStore.location={ca}.pem", "ssl.clientAuth=need",
            f"ssl.protocol={protocol}", f"ssl.enabledProtocols={protocol}",
            "ssl.ciphersuites=TLS_AES_128_GCM_SHA256,TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256"]))
        fleet.start("zookeeper", "java", "-Xmx128m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1",
                    "-XX:-UsePerfData", f"-Djdk.net.hosts.file={directory / 'hosts'}",
                    "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
                    "-Dzookeeper.preAllocSize=4096", "-cp", ":".join([CLASS_PATH, *NETTY_JARS]),
                    "org.apache.zookeeper.server.ZooKeeperServerMain", directory / "zoo.cfg")
        self._wait_until_serving()

    def restart(self):
        self._fleet.kill("zookeeper")
        self._fleet.restart("zookeeper")
        self._wait_until_serving()

    def _wait_until_serving(self):
        def is_serving():
            with (contextlib.suppress(OSError),
                  socket.create_connection((HOST, self.secure_port), timeout=5) as connection,
                  self._tls_context.wrap_socket(connection) as tls_connection):
                tls_connection.sendall(b"srvr")
                return b"Zookeeper version" in tls_connection.recv(4096)
            return False

        self._fleet.wait_until(is_serving, "ZooKeeper serves", 0.1)


class RecordingRelay(Relay):
    """Records what each client sends."""

    def __init__(self, server_port):
        self._streams = []
        super().__init__(server_port)

    def has_recorded(self, data):
        return any(data in stream for stream in self._streams.copy())

    def _forward_to_server(self, client, server):
        stream = bytearray()
        self._streams.append(stream)
        super()._forward_to_server(_RecordingSocket(client, stream), server)


class _RecordingSocket:
    def __init__(self, connection, stream):
        self._connection = connection
        self._stream = stream

    def recv(self, size):
        chunk = self._connection.recv(size)
        self._stream += chunk
        return chunk
