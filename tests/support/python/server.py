"""A test service with no Lockstep code: it loads a file and calls fixed ports.

--loader selects when it loads: on the reload hook, only at its start, or on the load hook.
"""

import argparse
import contextlib
import importlib
import os
import queue
import signal
import threading
import time
import zlib
from pathlib import Path

import http_transport
import request_kinds


class Service:
    """Holds one version, which the reload hook replaces."""

    def __init__(self, options, transport):
        self._options = options
        self._transport = transport
        self._data = {}
        self._open_version = None
        self._open_version_changed = threading.Condition()
        self._idle_clients = {port: queue.SimpleQueue() for port in options.call}
        # All servers append to the same file, which gives their events a total order.
        self._journal_fd = os.open(options.journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._version_log_fd = os.open(options.version_log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._load_initial_data()

    def handle_request(self, request_id, body):
        if request_kinds.STREAM_MARKER in request_id and "." not in request_id:
            return self._generate_stream(request_id)
        if request_id.endswith(request_kinds.ABANDONED_SUFFIX):
            return self._process_abandoned_request(request_id, deadline=float(body))
        if request_id.endswith(request_kinds.CONTINUE_AFTER_SWAP_SUFFIX):
            return self._continue_after_swap(request_id)
        return self._collect_hops(request_id, body)

    def handle_admin_request(self, action, _body):
        if action == "reload" and self._options.reload_delay:
            threading.Timer(self._options.reload_delay, self._activate_data,
                            [self._read_data()]).start()
        elif action == "reload":
            self._activate_data(self._read_data())
        elif action != "health":
            self._append_to_journal(action, self._data.get("version"))
        if action == "undrain":
            with self._open_version_changed:
                self._open_version = self._data.get("version")
                self._open_version_changed.notify_all()

    def _load_initial_data(self):
        # Without valid data, the node stays closed until a reload.
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._data = self._read_data()

    def _get_data(self):
        return self._data

    def _collect_hops(self, request_id, body):
        """Returns this node's hop, then its callees' hops."""
        initial_data = self._begin_request(request_id)
        hops = [hop for port in self._idle_clients
                for hop in self._call_callee(port, request_id, body)]
        # Read twice, so that a reload during the request appears as mixed versions.
        versions = [initial_data["version"], self._get_data()["version"]]
        return [{"node": self._options.name, "service_id": initial_data["service_id"],
                 "versions": versions, "checksum": zlib.crc32(body)}, *hops]

    def _generate_stream(self, request_id):
        for index in range(int(request_id.rpartition(request_kinds.STREAM_MARKER)[2])):
            hops = self._collect_hops(f"{request_id}.{index}", b"")
            deadline = float(request_kinds.encode_deadline())
            try:
                yield hops
            except GeneratorExit:
                # The client closed the stream. Simulate work that continues afterwards.
                late_id = f"{request_id}.late{request_kinds.ABANDONED_SUFFIX}"
                self._process_abandoned_request(late_id, deadline)
                raise
            time.sleep(request_kinds.STREAM_INTERVAL_SECONDS)

    def _process_abandoned_request(self, request_id, deadline):
        if time.monotonic() >= deadline:
            return []
        self._begin_request(request_id)
        time.sleep(request_kinds.ABANDONED_WORK_SECONDS)
        for port in self._idle_clients:
            if time.monotonic() < deadline:
                self._get_data_and_log_version(request_id)
                self._transport.Client(port).abandon(request_id, request_kinds.encode_deadline())
        return []

    def _continue_after_swap(self, request_id):
        version = self._begin_request(request_id)["version"]
        with self._open_version_changed:
            self._open_version_changed.wait_for(lambda: self._open_version != version)
        callee_request_id = request_id + ".call"
        return [hop for port in self._idle_clients
                for hop in self._call_callee(port, callee_request_id, b"")]

    def _begin_request(self, request_id):
        self._append_to_journal("request", request_id)
        return self._get_data_and_log_version(request_id)

    def _get_data_and_log_version(self, request_id):
        data = self._get_data()
        os.write(self._version_log_fd,
                 f"{request_id} {self._options.name} {data['version']}\n".encode())
        return data

    def _read_data(self, path=None):
        service_id, version = (path or self._options.data).read_text().split()
        return {"service_id": service_id, "version": version}

    def _activate_data(self, data):
        self._data = data
        self._append_to_journal("reload", data["version"])

    def _acquire_client(self, port):
        try:
            return self._idle_clients[port].get_nowait()
        except queue.Empty:
            return self._transport.Client(port, self._options.reconnect)

    def _call_callee(self, port, request_id, body):
        client = self._acquire_client(port)
        hops = client.call(request_id, body)
        self._idle_clients[port].put(client)
        return hops

    def _append_to_journal(self, event, subject):
        os.write(self._journal_fd, f"{self._options.name} {event} {subject}\n".encode())


class ExecService(Service):
    """Holds one version for its lifetime, and exits at its start if the data is invalid."""

    def handle_request(self, request_id, body):
        return None if request_id == "health" else super().handle_request(request_id, body)

    def _load_initial_data(self):
        self._data = self._read_data()
        self._resident_memory = b"x" * self._options.resident_bytes
        signal.signal(signal.SIGTERM, self._exit_after_delay)
        self._append_to_journal("start", self._data["version"])

    def _exit_after_delay(self, *_):
        time.sleep(self._options.stop_delay)
        os._exit(0)


class MultiVersionService(Service):
    """Holds several versions of one dataset, selects by the version header and forwards it."""

    def handle_admin_request(self, action, body):
        if action not in ("load", "unload"):
            return super().handle_admin_request(action, body)
        version = http_transport.get_request_header("Lockstep-Hook-Version")
        if action == "load":
            data_directory = Path(http_transport.get_request_header("Lockstep-Hook-Data-Path"))
            self._data_by_version[version] = self._read_data(data_directory / "data")
        else:
            self._data_by_version.pop(version, None)
        self._append_to_journal(action, version)

    def _load_initial_data(self):
        super()._load_initial_data()
        self._data_by_version = {self._data["version"]: self._data} if self._data else {}

    def _get_data(self):
        header = http_transport.get_request_header(http_transport.VERSION_HEADER)
        return self._data_by_version[header.partition("=")[2]]

    def _acquire_client(self, port):
        client = super()._acquire_client(port)
        client.headers[http_transport.VERSION_HEADER] = http_transport.get_request_header(
            http_transport.VERSION_HEADER)
        return client


SERVICE_CLASSES = {"reload": Service, "exec": ExecService, "load": MultiVersionService}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", required=True)
    parser.add_argument("--protocol", choices=["http", "grpc"], required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--loader", choices=SERVICE_CLASSES, default="reload")
    parser.add_argument("--admin-port", type=int, help="serves the hooks")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--journal", type=Path, required=True)
    parser.add_argument("--version-log", type=Path, required=True,
                        help="gets a line with the version that each request uses")
    parser.add_argument("--reload-delay", type=float, default=0,
                        help="seconds from the reload hook's return to the new data")
    parser.add_argument("--resident-bytes", type=int, default=0,
                        help="with --loader exec, memory to allocate and keep")
    parser.add_argument("--stop-delay", type=float, default=0,
                        help="with --loader exec, seconds from SIGTERM to the exit")
    parser.add_argument("--call", type=int, nargs="*", default=[])
    parser.add_argument("--reconnect", action="store_true")
    options = parser.parse_args()

    transport = importlib.import_module(f"{options.protocol}_transport")
    service = SERVICE_CLASSES[options.loader](options, transport)
    servers = [transport.serve(options.port, service.handle_request)]
    if options.admin_port:
        servers.append(http_transport.serve(options.admin_port, service.handle_admin_request))
    while servers:
        signal.pause()


if __name__ == "__main__":
    main()
