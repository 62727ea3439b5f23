"""Sends the same requests to a server directly, through its gate, and through gateway and gate."""

import dataclasses
import hashlib
import http.client
import socket
import unittest.mock

import servers
from fleet import HOST, TIMEOUT_SECONDS
from proxied_fleet import ProxiedFleetTest

# These headers depend on the connection or the time, or are added by the gate.
IGNORED_HEADERS = {"connection", "keep-alive", "transfer-encoding", "date", "lockstep-version"}


@dataclasses.dataclass(frozen=True)
class Request:
    method: str = "GET"
    target: str = "/"
    headers: tuple[str, ...] = ()
    body: bytes = b""
    version: str = "HTTP/1.1"
    is_chunked: bool = False
    half_closes: bool = False
    expected_statuses: tuple[int, ...] = (200,)

    def keeps_alive(self):
        return (self.version == "HTTP/1.1" and "Connection: close" not in self.headers
                and not self.half_closes)

    def encode(self):
        lines = [f"{self.method} {self.target} {self.version}", "Host: test", *self.headers]
        body = self.body
        if self.is_chunked:
            lines.append("Transfer-Encoding: chunked")
            chunks = [body[index:index + 7000] for index in range(0, len(body), 7000)]
            body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
        elif body:
            lines.append(f"Content-Length: {len(body)}")
        return "\r\n".join([*lines, "", ""]).encode() + body


def build_body(size):
    return hashlib.shake_128(b"body").digest(size)


REQUESTS = {
    **{method: Request(method) for method in
       ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND")},
    **{f"target {target[:30]}": Request(target=target) for target in
       ("/a%20b/%2F?q=%26&r=a+b&&", "/a//b/../c/.", "/a;b=c", "/?q=[1]|{2}^", "/" + "p" * 30_000)},
    **{f"body of {size} bytes": Request("POST", body=build_body(size))
       for size in (1, 60_000, 60_001, 70_000, 1_000_000)},
    **{f"chunked body of {size} bytes": Request("POST", body=build_body(size), is_chunked=True)
       for size in (0, 10, 300_000)},
    **{f"status {status}": Request(target=f"/status/{status}", expected_statuses=(status,))
       for status in servers.STATUSES},
    "GET with a body": Request(body=b"body"),
    "100-continue": Request("POST", headers=("Expect: 100-continue",), body=b"body"),
    "HTTP/1.0": Request(version="HTTP/1.0"),
    "Connection: close": Request(headers=("Connection: close",)),
    "half-close": Request(half_closes=True),
    "half-close after a body": Request("POST", body=b"body", half_closes=True),
    "repeated and empty fields": Request(headers=("X-Field: 1", "X-Field: 2, 3", "X-Field-0:")),
    "UTF-8 field": Request(headers=("Cookie: c=é",)),
    "60 KB cookie": Request(headers=("Cookie: c=" + "x" * 61_440,)),
    "250 fields of 62 KB, with a body": Request("POST", body=build_body(10_000), headers=tuple(
        f"X-Field-{index:03}: {'v' * 238}" for index in range(249))),
    "large response headers": Request(target="/cookies"),
    "large response": Request(target="/large"),
    "compressed response": Request(target="/large", headers=("Accept-Encoding: gzip",)),
    "range": Request(target="/large", headers=("Range: bytes=5-14",),
                     expected_statuses=(200, 206)),
}


def open_connection(port):
    return socket.create_connection((HOST, port), TIMEOUT_SECONDS)


def send_request(connection, request):
    """Returns the comparable parts of the response, and whether the connection can be reused."""
    connection.sendall(request.encode())
    if request.half_closes:
        connection.shutdown(socket.SHUT_WR)
    with http.client.HTTPResponse(connection, method=request.method) as response:
        response.begin()
        headers = [(name.lower(), value) for name, value in response.getheaders()
                   if name.lower() not in IGNORED_HEADERS]
        result = response.status, headers, hashlib.sha256(response.read()).hexdigest()
        return result, request.keeps_alive() and not response.will_close


def collect_results(port, reuses_connections):
    results, connection = {}, None
    for name, request in REQUESTS.items():
        connection = connection or open_connection(port)
        try:
            results[name], is_reusable = send_request(connection, request)
        except (OSError, http.client.HTTPException) as error:
            results[name], is_reusable = (repr(error),), False
        if not (is_reusable and reuses_connections):
            connection = connection.close()
    if connection:
        connection.close()
    return results


class Differential(ProxiedFleetTest):
    def compare_results(self, start_server):
        # Python's server reads its headers with this limit too.
        self.enterContext(unittest.mock.patch.object(http.client, "_MAXHEADERS", 1000))
        backend_port = start_server(self.fleet)
        self.start_proxies([backend_port])
        for reuses_connections in (False, True):
            direct_results = collect_results(backend_port, reuses_connections)
            for name, request in REQUESTS.items():
                self.assertIn(direct_results[name][0], request.expected_statuses, name)
            for proxy_kind, port in (("gate", self.gate_ports[0]), ("gateway", self.gateway_port)):
                for name, result in collect_results(port, reuses_connections).items():
                    with self.subTest(name, proxy_kind=proxy_kind,
                                      reuses_connections=reuses_connections):
                        self.assertEqual(result, direct_results[name])

    def test_nginx(self):
        self.compare_results(servers.start_nginx)

    def test_nodejs(self):
        self.compare_results(servers.start_nodejs)

    def test_python(self):
        self.compare_results(servers.start_python)
