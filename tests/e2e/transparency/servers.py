"""nginx, Node.js and Python servers with the same routes. Each start function returns the port.

/status/N responds with that status, /cookies with large headers, and /large with 1 MB of unknown
length. Every other target gets a description of the request.
"""

import hashlib
import http.server
import json
import threading

from fleet import HOST, is_listening

COOKIES = ["a=" + "x" * 60_000, "b=1"]
LARGE_BODY = b"0123456789" * 100_000
STATUSES = [201, 204, 304, 404, 409, 425, 500, 502, 503]

NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  client_max_body_size 0;
  large_client_header_buffers 4 128k;
  map "" $padding { default %(padding)s; }
  server {
    listen %(address)s;
    %(status_locations)s
    location = /cookies {
      add_header Set-Cookie a=%(cookie)s;
      add_header Set-Cookie b=1;
      return 200;
    }
    location = /large { root .; gzip on; gzip_types *; }
    location / {
      # For a chunked body, $content_length would depend on how it was split into packets.
      return 200 "$request_method $request_uri $http_content_length $http_cookie $http_x_field_199";
    }
  }
}
"""

NODE_SCRIPT = """
require('http').createServer({maxHeaderSize: 1 << 20}, (request, response) => {
  const hash = require('crypto').createHash('sha256'), {method, url} = request;
  request.on('data', chunk => hash.update(chunk)).on('end', () => {
    if (url.startsWith('/status/')) return response.writeHead(+url.slice(8)).end();
    if (url === '/cookies') response.setHeader('Set-Cookie', ['a=' + 'x'.repeat(60000), 'b=1']);
    if (url === '/large') response.write('0123456789'.repeat(100000));
    const headers = Object.entries(request.headers).filter(([name]) => /^(x-fi|cookie)/.test(name));
    response.end(JSON.stringify([method, url, headers, hash.digest('hex')]));
  });
}).listen(+process.argv[1], '127.0.0.1');
"""


def start_nginx(fleet):
    port = fleet.reserve_port()
    (fleet.directory / "large").write_bytes(LARGE_BODY)
    (fleet.directory / "nginx.conf").write_text(NGINX_CONFIG % {
        "address": f"{HOST}:{port}",
        "padding": "x" * 3000,  # A parameter is limited to 4 KB.
        "cookie": "$padding" * 20,
        "status_locations": "\n".join(f"location = /status/{status} {{ return {status}; }}"
                                      for status in STATUSES)})
    fleet.start("nginx", "/usr/sbin/nginx", "-p", fleet.directory, "-c", "nginx.conf",
                "-e", "stderr")
    fleet.wait_until(lambda: is_listening(port), "nginx listens")
    return port


def start_nodejs(fleet):
    port = fleet.reserve_port()
    fleet.start("node", "node", "-e", NODE_SCRIPT, port)
    fleet.wait_until(lambda: is_listening(port), "Node.js listens")
    return port


class PythonHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def do_GET(self):
        digest = hashlib.sha256(self.read_body()).hexdigest()
        headers = [(name.lower(), value) for name, value in self.headers.items()
                   if name.lower().startswith(("x-field", "cookie"))]
        body = json.dumps([self.command, self.path, headers, digest]).encode()
        status = int(self.path.removeprefix("/status/")) if "/status/" in self.path else 200
        self.send_response_only(status)
        for cookie in COOKIES if self.path == "/cookies" else []:
            self.send_header("Set-Cookie", cookie)
        if self.path == "/large":
            body, self.close_connection = LARGE_BODY, True
        elif status in (204, 304):
            body = b""
        else:
            self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_PROPFIND = do_GET


def start_python(fleet):
    server = http.server.ThreadingHTTPServer((HOST, 0), PythonHandler)
    server.handle_error = lambda *_: None  # HAProxy resets its idle connections.
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port
