"""nginx in one process, with no path that needs root."""

from fleet import HOST, Fleet, is_listening

CONFIG_TEMPLATE = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  {http_directives}
  server {{ listen {host}:{port}; {server_directives} }}
}}
"""


def start_nginx(fleet: Fleet, http_directives: str, server_directives: str) -> int:
    """Returns nginx's port. Relative paths are resolved against `fleet.directory`."""
    port = fleet.reserve_port()
    (fleet.directory / "nginx.conf").write_text(
        CONFIG_TEMPLATE.format(http_directives=http_directives, server_directives=server_directives,
                               host=HOST, port=port))
    fleet.start("nginx", "/usr/sbin/nginx", "-p", fleet.directory, "-c", "nginx.conf",
                "-e", "stderr")
    fleet.wait_until(lambda: is_listening(port), "nginx listens")
    return port
