"""Real-world source layouts: the correct data goes live, or the error suggests a fix."""

import collections
import gzip
import io
import itertools
import json
import os
import random
import socket
import stat
import tarfile
import threading
import zipfile
from unittest import mock

from data_fleet import DataFleetTest
from fleet import DATASET, HOST, get_agent_name
from origin import Origin

APPLE_DOUBLE_MAGIC = b"\0\5\26\7"


class SourcesTest(DataFleetTest):
    def assert_rolls_out(self, expected_files, *arguments, node="a1"):
        self.fleet.run_lockstep("rollout", DATASET, "--from", *arguments)
        current = self.fleet.get_current_link(node)
        self.assertEqual({str(path.relative_to(current)): path.read_bytes()
                          for path in current.rglob("*") if not path.is_dir()}, expected_files)

    def assert_refused(self, expected_text, *arguments):
        self.assert_exits(2, expected_text, "rollout", DATASET, "--from", *arguments)

    def write_tar(self, name, files, compression="gz"):
        with tarfile.open(self.directory / name, f"w:{compression}") as archive:
            for path, content in files.items():
                entry = tarfile.TarInfo(path)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        return self.directory / name

    def write_zip(self, name, files):
        with zipfile.ZipFile(self.directory / name, "w") as archive:
            for path, content in files.items():
                archive.writestr(path, content)
        return self.directory / name


class Archives(SourcesTest):
    def test_the_format_is_detected_from_the_file_name(self):
        self.deploy(["a1"])
        for name, compression in (("D.TAR.GZ", "gz"), ("d.txz", "xz"), ("d.tbz2", "bz2")):
            files = {"content": name.encode()}
            self.assert_rolls_out(files, f"a={self.write_tar(name, files, compression)}")
        self.assert_rolls_out({"content": b"zip"},
                              f"a={self.write_zip('D.Zip', {'content': b'zip'})}")
        for name in ("d.tar.gz.1", "download", "d.gz", "build-1.2"):
            self.assert_refused("its name does not end like one",
                                f"a={self.write_tar(name, {'content': b'x'})}")
        (self.directory / "d.7z").write_bytes(b"7z")
        self.assert_refused("cannot be unpacked", f"a={self.directory}/d.7z")

        model = self.write_zip("model.pt", {"weights": b"1"})
        self.assert_rolls_out({"model.pt": model.read_bytes()}, f"a={model}")
        origin = self.enterContext(Origin(self.directory))
        self.assert_rolls_out({"content": b"d.txz"}, f"a={origin.url}/d%2Etxz")

    def test_a_top_level_directory_and_apple_metadata(self):
        self.deploy(["a1", "b1"])
        archive = self.write_tar("41.tgz", {
            "._release-41": APPLE_DOUBLE_MAGIC, "release-41/._a": APPLE_DOUBLE_MAGIC,
            "release-41/a/content": b"a41", "release-41/a/._content": APPLE_DOUBLE_MAGIC,
            "release-41/a/empty/._gone": APPLE_DOUBLE_MAGIC, "release-41/b/content": b"b41"})
        self.assert_rolls_out({"content": b"a41"}, archive)
        self.assertEqual(self.read_content("b1"), "b41")

        archive = self.write_zip("42.zip", {"x/y/content": b"42", ".DS_Store": b"",
                                            "__MACOSX/x/y/._content": APPLE_DOUBLE_MAGIC})
        self.fleet.run_lockstep("pack", archive)
        source_arguments = [f"a={archive}", "--from", f"b={archive}"]
        self.assert_rolls_out({"content": b"42"}, *source_arguments, "--strip-components", 2)
        self.assert_rolls_out({"x/y/content": b"42", ".DS_Store": b""}, *source_arguments)
        self.assert_refused('"x/y" to hold one directory', *source_arguments,
                            "--strip-components", 3)
        self.assert_refused("has no directory a", archive)
        self.assert_refused("is for archives", self.create_source("T2"), "--strip-components", 1)


class Directories(SourcesTest):
    def test_symbolic_links_are_followed_on_request(self):
        self.deploy(["a1"])
        snapshot = self.directory / "cache/snapshots/1"
        snapshot.mkdir(parents=True)
        (self.directory / "cache/blobs").mkdir()
        (self.directory / "cache/blobs/ab").write_bytes(b"weights")
        (snapshot / "model").symlink_to("../../blobs/ab")
        (snapshot / "all").symlink_to(self.directory / "cache/blobs")
        self.assert_refused("--follow-symlinks", f"a={snapshot}")
        expected = {"model": b"weights", "all/ab": b"weights"}
        self.assert_rolls_out(expected, f"a={snapshot}", "--follow-symlinks")
        self.assertFalse((self.fleet.get_current_link("a1") / "model").is_symlink())
        self.fleet.run_lockstep("pack", snapshot, "--follow-symlinks")
        self.assert_rolls_out(expected, f"a={snapshot}", "--follow-symlinks")

        for target, expected_text in (("missing", "cannot follow"),
                                      (".", "a directory that contains it")):
            (snapshot / "link").symlink_to(target)
            self.assert_refused(expected_text, f"a={snapshot}", "--follow-symlinks")
            (snapshot / "link").unlink()

    def test_file_modes_are_preserved_and_verified(self):
        def get_mode(node, name):
            return stat.S_IMODE((self.fleet.get_current_link(node) / name).stat().st_mode)

        self.deploy(["a1"])
        source = self.create_source("T2") / "a"
        source.chmod(0o700)
        (source / "content").chmod(0o640)
        self.roll_out("T2")
        self.assertEqual([get_mode("a1", "."), get_mode("a1", "content")], [0o755, 0o640])

        (source / "content").chmod(0o600)
        self.assert_refused("other file modes", source.parent, "--version", "T2")
        self.start_node("a2")
        self.fleet.wait_for_log(get_agent_name("a2"), "mode differs")
        source.chmod(0o750)
        (source / "content").chmod(0o640)
        self.wait_until_serving("a2", "T2")

        (self.fleet.get_current_link("a1") / "content").chmod(0o600)
        self.roll_out("T3")
        self.fleet.run_lockstep("rollback", DATASET)
        self.assertEqual(get_mode("a1", "content"), 0o640)

    def test_a_tilde_is_the_home_directory(self):
        self.enterContext(mock.patch.dict(os.environ, HOME=str(self.directory)))
        self.deploy(["a1"])
        config = self.directory / "etc/agent.json"
        config.parent.mkdir()
        config.write_text(json.dumps(
            {"dataset": DATASET, "service": "a", "node": "a2", "data_dir": "~/a2"}))
        self.fleet.start("a2-agent", self.fleet.get_program_path("lockstep-agent"), "--config",
                         config)
        self.wait_until_serving("a2", "T1")
        self.create_source("T2")
        self.assert_rolls_out({"content": b"T2"}, "a=~/sources/T2/a", node="a2")

    def test_a_late_mount_is_waited_for(self):
        self.deploy(["a1"], "--missing-timeout", "10m")
        archive = self.write_tar("sources/T3.tgz", {"a/content": b"T3"})
        for version, source in (("T2", self.create_source("T2")), ("T3", archive)):
            self.fleet.run_lockstep("pause", DATASET)
            self.fleet.run_lockstep("rollout", DATASET, "--version", version, "--from", source,
                                    "--detach")
            (self.directory / "sources").rename(self.directory / "unmounted")
            self.fleet.run_lockstep("resume", DATASET)
            self.wait_until(lambda: "trying again" in self.fleet.run_lockstep("status"),
                            "the agent retries the fetch")
            (self.directory / "unmounted").rename(self.directory / "sources")
            self.wait_until_serving("a1", version)
            self.wait_for_state("steady")


class Http(SourcesTest):
    def setUp(self):
        super().setUp()
        self.deploy(["a1"], "--missing-timeout", "10m", max_size_change=False)
        self.origin = self.enterContext(Origin(self.directory / "sources"))

    def pack_source(self, name, files):
        source = self.directory / "sources" / name
        (source / "a").mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            (source / "a" / path).write_bytes(content)
        self.fleet.run_lockstep("pack", source)
        return f"{self.origin.url}/{name}"

    def test_an_encoded_response_is_decoded(self):
        def encode(path, _request, body):
            is_encoded = path.endswith((".gz", "precompressed"))
            return body is not None and (200, {"Content-Encoding": "gzip"},
                                         body if is_encoded else gzip.compress(body, mtime=0))

        rng = random.Random(1)
        same_size_content = next(content for content in (b"x" * size for size in itertools.count(1))
                                 if len(gzip.compress(content)) == len(content))
        files = {"large": b"0123456789" * 2_000_000, "empty": b"", "same-size": same_size_content,
                 "data.gz": gzip.compress(b"data"), "precompressed": gzip.compress(b"script"),
                 **{f"small-{index}": rng.randbytes(50) for index in range(300)}}
        url = self.pack_source("T2", files)
        self.origin.override_response = encode
        self.assert_rolls_out(files, url)
        (self.origin.root / "single").write_bytes(b"no manifest")
        self.assert_rolls_out({"single": b"no manifest"}, f"a={self.origin.url}/single")
        self.assert_rolls_out({"data.gz": files["data.gz"]}, f"a={url}/a/data.gz")

    def test_a_stale_cache_is_bypassed_or_refused(self):
        cache = {}

        def use_cache(get_key):
            def respond(path, request, body):
                if body is None:
                    return None
                key = get_key(path, request)
                return 200, {"Age": 60} if key in cache else {}, cache.setdefault(key, body)

            self.origin.override_response = respond

        use_cache(lambda _path, request: request.path)
        for content in (b"first", b"other"):
            self.assert_rolls_out({"content": content},
                                  self.pack_source("latest", {"content": content}))
        for content in (b"one", b"two", b"longer"):
            self.write_tar("sources/latest.tar", {"content": content}, compression="")
            self.assert_rolls_out({"content": content}, f"a={self.origin.url}/latest.tar")
        self.assert_rolls_out({"content": b"first"},
                              self.pack_source("latest", {"content": b"first"}))
        use_cache(lambda path, _request: path)
        self.assert_refused("Purge the cache", self.pack_source("latest", {"content": b"third"}))

    def test_a_file_that_is_missing_or_forbidden_at_first_is_retried(self):
        statuses = collections.deque([404, 404, 403, 403, 401, 401])
        self.origin.override_response = lambda path, _request, _body: (
            path.endswith("/content") and statuses and (statuses.popleft(), {}, b""))
        self.assert_rolls_out({"content": b"late"}, self.pack_source("T2", {"content": b"late"}))

    def test_an_unauthorized_parent_is_ignored(self):
        self.origin.override_response = lambda path, _request, _body: (
            path != "/T1/a/content" and (401, {}, b""))
        self.assert_rolls_out({"content": b"T1"}, f"a={self.origin.url}/T1/a/content")
        self.assert_refused("~/.netrc", f"a={self.origin.url}/T1/a")


class Errors(SourcesTest):
    def test_each_error_names_its_cause_and_a_suggested_action(self):
        self.deploy(["a1"])
        origin = self.enterContext(Origin(self.directory))
        for status, headers, body in (
                (301, {"x-amz-bucket-region": "eu-west-1"}, b"<Code>PermanentRedirect</Code>"),
                (400, {}, b"<Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region>")):
            origin.override_response = lambda *_, response=(status, headers, body): response
            with mock.patch.dict(os.environ, AWS_ENDPOINT_URL_S3=origin.url,
                                 AWS_REGION="us-east-1", AWS_CONFIG_FILE=os.devnull,
                                 AWS_SHARED_CREDENTIALS_FILE=os.devnull):
                self.assert_refused(f"in the region eu-west-1 (status {status}). Set AWS_REGION",
                                    "s3://bucket/T2")

        origin.override_response = lambda *_: (407, {}, b"")
        with mock.patch.dict(os.environ, http_proxy=origin.url, https_proxy=origin.url,
                             no_proxy="", NO_PROXY=""):
            for scheme in ("http", "https"):
                self.assert_refused("the proxy needs a password",
                                    f"{scheme}://{HOST}:{origin.server_port}/T2")

        archive = self.write_zip("deflate64.zip", {"a/content": b"x" * 100})
        content = bytearray(archive.read_bytes())
        content[8] = content[content.index(b"PK\1\2") + 10] = 9
        archive.write_bytes(content)
        self.assert_refused("make the zip with deflate", archive)

        names = [f"s{index}" for index in range(400)]
        spec = self.directory / "large.json"
        spec.write_text(json.dumps({"dataset": "large", "services": {
            name: {"shards": 256, "calls": names[index + 1:]}
            for index, name in enumerate(names)}}))
        self.assert_exits(2, "there are 102400, counting each shard", "apply", spec)

    def test_a_zookeeper_at_its_connection_limit_is_reported(self):
        listener = self.enterContext(socket.create_server((HOST, 0)))
        self.addCleanup(listener.shutdown, socket.SHUT_RDWR)

        def close_connections():
            try:
                while True:
                    listener.accept()[0].close()
            except OSError:
                pass

        threading.Thread(target=close_connections, daemon=True).start()
        self.assertNotIn("maxClientCnxns", self.fleet.try_lockstep("status").stderr)
        self.fleet.zookeeper_address = f"{HOST}:{listener.getsockname()[1]}"
        self.assert_exits(3, "maxClientCnxns", "status")
        self.start_node("a1")
        self.fleet.wait_for_log(get_agent_name("a1"), "maxClientCnxns")
