"""One libtorrent peer, as a line server.

It replies to the first input line when it is ready, to the second when it starts to download, and
to the third when it has the file. It then seeds until its input is closed.
"""

import argparse
import sys
import time
from pathlib import Path

import libtorrent  # type: ignore[import]

PORT = 6881
TIMEOUT_SECONDS = 600
POLL_SECONDS = 0.05
# With these settings and this piece size, a swarm on equal links was fastest of six configurations.
PIECE_BYTES = 64 << 10
SESSION_SETTINGS = {
    "enable_dht": False, "enable_lsd": False, "enable_upnp": False, "enable_natpmp": False,
    "enable_outgoing_utp": False, "enable_incoming_utp": False, "unchoke_slots_limit": -1,
    "request_queue_time": 1}


def write_torrent(torrent_path: Path, data_path: Path) -> None:
    storage = libtorrent.file_storage()
    libtorrent.add_files(storage, str(data_path))
    torrent = libtorrent.create_torrent(storage, PIECE_BYTES)
    libtorrent.set_piece_hashes(torrent, str(data_path.parent))
    torrent_path.write_bytes(libtorrent.bencode(torrent.generate()))


def acknowledge_request() -> None:
    if not sys.stdin.readline():
        sys.exit("torrent_client: standard input was closed")
    print(1, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torrent_path", type=Path)
    parser.add_argument("data_path", type=Path, help="if it exists, torrent_path is made from it")
    parser.add_argument("address")
    parser.add_argument("peer_addresses", nargs="*")
    options = parser.parse_args()

    if options.data_path.exists():
        write_torrent(options.torrent_path, options.data_path)
    torrent = libtorrent.torrent_info(str(options.torrent_path))
    session = libtorrent.session(
        dict(SESSION_SETTINGS, listen_interfaces=f"{options.address}:{PORT}"))
    acknowledge_request()
    acknowledge_request()
    handle = session.add_torrent({"ti": torrent, "save_path": str(options.data_path.parent),
                                  "flags": 0})
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (status := handle.status()).is_seeding:
        if time.monotonic() > deadline:
            sys.exit(f"torrent_client: {options.data_path} is incomplete after {TIMEOUT_SECONDS} s")
        if status.num_peers < len(options.peer_addresses):
            for address in options.peer_addresses:
                handle.connect_peer((address, PORT))
        time.sleep(POLL_SECONDS)
    acknowledge_request()
    sys.stdin.read()


if __name__ == "__main__":
    main()
