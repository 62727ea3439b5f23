"""A loopback TCP relay that can delay a server's responses or simulate a network partition."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable

from fleet import HOST

ChunkQueue = queue.SimpleQueue[tuple[float, bytes] | None]


def _start_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _shut_down(connection: socket.socket) -> None:
    """Unlike close(), shutdown() also unblocks another thread that is reading."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Relay:
    """Delays data from the server to the client by `delay_seconds`, which may change any time."""

    def __init__(self, server_port: int, address: tuple[str, int] = (HOST, 0)) -> None:
        self.delay_seconds = 0.0
        self.delayed_bytes = 0
        self.server_port = server_port
        self._clients: set[socket.socket] = set()
        self._link_up = threading.Event()
        self._link_up.set()
        self._listener = socket.create_server(address)
        self.port: int = self._listener.getsockname()[1]
        _start_thread(self._accept_connections)

    @property
    def has_clients(self) -> bool:
        return bool(self._clients)

    def partition(self) -> None:
        """Blocks both directions. As in TCP, data sent meanwhile arrives after heal()."""
        self._link_up.clear()

    def heal(self) -> None:
        self._link_up.set()

    def reset_connections(self) -> None:
        """Closes every connection, and drops the data not yet delivered to clients."""
        for client in self._clients.copy():
            _shut_down(client)

    def close(self) -> None:
        _shut_down(self._listener)
        self._listener.close()

    def _accept_connections(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                _start_thread(self._handle_client, self._listener.accept()[0])

    def _handle_client(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            # A connection accepted during a partition never reaches the server.
            if not self._link_up.is_set():
                self._link_up.wait()
                return
            with socket.create_connection((HOST, self.server_port)) as server:
                self._clients.add(client)
                try:
                    self._relay_traffic(client, server)
                finally:
                    self._link_up.wait()
                    self._clients.remove(client)
                    _shut_down(client)
                    _shut_down(server)

    def _relay_traffic(self, client: socket.socket, server: socket.socket) -> None:
        for connection in (client, server):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        pending_chunks = ChunkQueue()
        _start_thread(self._forward_to_server, client, server)
        _start_thread(self._read_ahead, server, pending_chunks)
        while item := pending_chunks.get():
            due_time, chunk = item
            time.sleep(max(0, due_time - time.monotonic()))
            self._link_up.wait()
            client.sendall(chunk)

    def _forward_to_server(self, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while chunk := client.recv(65536):
                self._link_up.wait()
                server.sendall(chunk)
        self._link_up.wait()
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_WR)

    # Reads ahead of the sender, so that the delays of successive chunks do not add up.
    def _read_ahead(self, server: socket.socket, pending_chunks: ChunkQueue) -> None:
        with contextlib.suppress(OSError):
            while chunk := server.recv(65536):
                self.delayed_bytes += len(chunk) if self.delay_seconds else 0
                pending_chunks.put((time.monotonic() + self.delay_seconds, chunk))
        pending_chunks.put(None)
