"""A web server for a directory, whose responses a test can alter as a CDN or object store would."""

import http.server
import re
import threading
import urllib.parse

from fleet import HOST


class Origin(http.server.ThreadingHTTPServer):
    """`override_response(path, request, body)` may return (status, headers, body) to send instead.

    `body` is None if there is no such file. A range applies to the body that is returned.
    """

    def __init__(self, root):
        super().__init__((HOST, 0), _Handler)
        self.root = root
        self.url = f"http://{HOST}:{self.server_port}"
        self.override_response = lambda path, request, body: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        """A client may close its connection in mid-response."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        file = self.server.root / path.lstrip("/")
        body = file.read_bytes() if file.is_file() else None
        status, headers, body = (self.server.override_response(path, self, body)
                                 or (404 if body is None else 200, {}, body or b""))
        if status == 200 and (range_match := re.fullmatch(r"bytes=(\d+)-(\d*)",
                                                          self.headers.get("Range", ""))):
            first_byte, last_byte = (int(range_match[1]),
                                     min(int(range_match[2] or len(body)), len(body) - 1))
            status = 206 if first_byte <= last_byte else 416
            headers = {**headers, "Content-Range": f"bytes {first_byte}-{last_byte}/{len(body)}"}
            body = body[first_byte:last_byte + 1]
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_CONNECT = do_GET
