"""Plain HTTP/1.1 for the test's servers and clients. Nothing is retried, no header forwarded."""

import contextlib
import http.client
import http.server
import json
import select
import socket
import struct
import threading
import time
import types

from fleet import HOST, TIMEOUT_SECONDS
from request_kinds import is_abandoned_with_reset

ABANDON_AFTER_SECONDS = 0.1
VERSION_HEADER = "Lockstep-Version"

_current_request = threading.local()


def get_request_header(name):
    """Returns a header of the request that the calling thread is serving."""
    return _current_request.headers[name]


class Client:
    """One connection, kept alive. Not thread-safe.

    With `reconnect`, the server may close the connection between requests, and the next request
    opens another. A request that has been sent is never repeated.
    """

    def __init__(self, port, reconnect=False):
        self.headers = {}  # Sent with every request.
        self._reconnect = reconnect
        self._connection = http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)

    def call(self, request_id, body=b""):
        return json.loads(self._send_request(request_id, body).read())

    def stream(self, request_id):
        """Yields each message of a streamed response. Raises if the stream is truncated."""
        response = self._send_request(request_id, b"")
        while (message := json.loads(response.readline())) != "end":
            if isinstance(message, str):
                raise RuntimeError(f"status 500 {message}")
            yield message
        response.read()

    def abandon(self, request_id, body):
        """Sends a request and disconnects before its response. `request_id` selects RST or FIN."""
        self._connection.request("POST", f"/{request_id}", body)
        time.sleep(ABANDON_AFTER_SECONDS)
        if is_abandoned_with_reset(request_id):
            self._connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER,
                                             struct.pack("ii", 1, 0))
        self.close()

    def close(self):
        self._connection.close()

    def _send_request(self, request_id, body):
        idle_socket = self._connection.sock
        if self._reconnect and idle_socket and select.select([idle_socket], [], [], 0)[0]:
            self._connection.close()
        self._connection.request("POST" if body else "GET", f"/{request_id}", body or None,
                                 self.headers)
        response = self._connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"status {response.status} {response.read().decode()}")
        # http.client would reconnect silently, and keep-alive would go untested.
        if response.will_close and not self._reconnect:
            raise RuntimeError("the connection was not kept alive")
        return response


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Ignores errors: a proxy may reset an idle connection, and clients report failures."""


def serve(port, handler):
    """Serves handler(request_id, body) in the background while the result is referenced.

    If `handler` returns a generator, each of its values is sent as one line of a chunked response.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            _current_request.headers = self.headers
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                result = handler(self.path[1:], body)
                if isinstance(result, types.GeneratorType):
                    with contextlib.closing(result):
                        return self.send_stream(result)
                status, response_body = 200, json.dumps(result).encode()
            except Exception as error:
                status, response_body = 500, repr(error).encode()
            self.send_response_only(status)
            self.send_header("Content-Length", len(response_body))
            self.end_headers()
            self.wfile.write(response_body)

        do_POST = do_GET

        def send_stream(self, messages):
            self.send_response_only(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            try:
                for message in messages:
                    self.send_message(message)
                self.send_message("end")
            except Exception as error:
                self.send_message(repr(error))
            self.wfile.write(b"0\r\n\r\n")

        def send_message(self, message):
            line = json.dumps(message).encode() + b"\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))

    server = _Server((HOST, port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
