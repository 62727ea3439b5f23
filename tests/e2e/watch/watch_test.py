"""`status --watch` and `tree --watch`, on a pipe and on an emulated terminal."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import signal
import socket
import struct
import subprocess
import termios
import time
import unittest

import pyte
from kazoo.client import KazooClient

from build_paths import PROGRAMS_DIR
from fleet import DATASET, HOST, TIMEOUT_SECONDS, run_fleet, wait_until

ENTER_ALT_SCREEN, LEAVE_ALT_SCREEN = b"\x1b[?1049h", b"\x1b[?7h\x1b[?25h\x1b[?1049l"
# Set title, bell, clear screen (7-bit, UTF-8 and 8-bit forms), and a right-to-left override.
CONTROL_SEQUENCES = b"\x1b]0;title\x07\x1b[2J\xc2\x9b2J\x9b2J\xe2\x80\xae\r\x08\x7f"


class Watcher:
    """Runs a --watch command on a pseudo-terminal of `terminal_size`, or else on a pipe."""

    def __init__(self, test_case, *arguments, terminal_size=None, **extra_environment):
        self.output = b""
        self.reader_fd, writer_fd = pty.openpty() if terminal_size else os.pipe()
        self.screen = pyte.Screen(80, 24)
        self._stream = pyte.ByteStream(self.screen)
        if terminal_size:
            self._set_terminal_size(*terminal_size)
        environment = {**os.environ, "LOCKSTEP_ZK": test_case.fleet.zookeeper_address,
                       "TERM": "xterm", "NO_COLOR": "", "LC_ALL": "C", **extra_environment}
        # A separate process group, because the kernel ignores SIGTSTP for an orphaned group.
        self.process = subprocess.Popen([PROGRAMS_DIR / "lockstep", *arguments, "--watch"],
                                        stdin=subprocess.DEVNULL, stdout=writer_fd, process_group=0,
                                        stderr=writer_fd if terminal_size else subprocess.PIPE,
                                        env=environment)
        os.close(writer_fd)
        test_case.enterContext(self.process)
        test_case.addCleanup(self.close)
        test_case.addCleanup(self.process.kill)

    def _set_terminal_size(self, rows, columns):
        fcntl.ioctl(self.reader_fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self.screen.resize(rows, columns)

    def resize(self, rows, columns):
        self._set_terminal_size(rows, columns)
        self.process.send_signal(signal.SIGWINCH)

    def close(self):
        if self.reader_fd is not None:
            os.close(self.reader_fd)
        self.reader_fd = None

    def read(self):
        with contextlib.suppress(OSError):
            while select.select([self.reader_fd], [], [], 0)[0]:
                if not (chunk := os.read(self.reader_fd, 65536)):
                    break
                self.output += chunk
                self._stream.feed(chunk)
        return self.output

    def read_rows(self):
        self.read()
        cells = self.screen.buffer
        return ["".join(cells[y][x].data for x in range(self.screen.columns)).rstrip()
                for y in range(self.screen.lines)]

    def wait_for_screen(self, pattern):
        """Returns the rows of a whole frame that matches."""
        def has_matching_frame():
            text = "\n".join(self.read_rows())
            return self.output.endswith(b"\x1b[H") and re.search(pattern, text, re.DOTALL)

        try:
            wait_until(has_matching_frame, f"the screen shows {pattern}")
        except TimeoutError:
            print("\n".join(self.read_rows()))
            raise
        return self.read_rows()

    def wait_for_output(self, pattern):
        wait_until(lambda: re.search(pattern, self.read().decode(errors="replace"), re.DOTALL),
                   f"the watcher prints {pattern}")

    def read_json_lines(self):
        return [json.loads(line) for line in self.read().split(b"\n")[:-1]]

    def stop(self, signal_number):
        self.process.send_signal(signal_number)
        wait_until(lambda: self.read() and self.process.poll() is not None, "the process exits")
        self.read()
        return self.process.returncode


class WatchMode(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.fleet = cls.enterClassContext(run_fleet(PROGRAMS_DIR))
        cls.fleet.start_dev_coordinator({"services": {"a": {}}, "on_failure": "pause"})
        cls.failure_file = cls.fleet.directory / "reload_error"
        for i in range(12):
            cls.fleet.start_agent(f"a{i}", "--service", "a",
                                  "--reload", f"! cat {cls.failure_file} 2>/dev/null")
        cls.fleet.wait_for_agents()
        cls.fleet.run_lockstep("rollout", DATASET, "--version", "v1")

    @contextlib.contextmanager
    def connect_to_zookeeper(self):
        client = KazooClient(self.fleet.zookeeper_address)
        client.start(TIMEOUT_SECONDS)
        try:
            yield client
        finally:
            client.stop()
            client.close()

    def assert_no_control_characters(self, output):
        self.assertNotRegex(output.decode(), "[\0-\x08\x0b-\x1f\x7f-\x9f\u202e]")

    def test_a_pipe_gets_each_change_and_nothing_else(self):
        text_watcher, json_watcher = (Watcher(self, "status", DATASET),
                                      Watcher(self, "status", "--json"))
        plain_watchers = [Watcher(self, "status", terminal_size=(5, 20), **{name: value})
                          for name, value in (("NO_COLOR", "1"), ("TERM", "dumb"))]
        for watcher in (text_watcher, json_watcher, *plain_watchers):
            watcher.wait_for_output("a11")
        self.fleet.run_lockstep("rollout", DATASET, "--version", "piped")
        for watcher in (text_watcher, *plain_watchers):
            watcher.wait_for_output(r"steady on piped.*a9 +serving piped")
            self.assertNotIn(b"\x1b", watcher.output)

        def get_latest_status():
            return {name: value
                    for name, value in json_watcher.read_json_lines()[-1].items() if name != "at"}

        wait_until(
            lambda: get_latest_status() == {
                "connected": True, **json.loads(self.fleet.run_lockstep("status", "--json"))},
            "the last line is the status")
        for frames in (re.split(rb"--- \S+\n", text_watcher.output),
                       [{**line, "at": None} for line in json_watcher.read_json_lines()]):
            for earlier, later in zip(frames, frames[1:]):
                self.assertNotEqual(earlier, later)

    def test_nothing_is_read_or_printed_while_nothing_changes(self):
        with self.connect_to_zookeeper() as client:
            client.create("/quiet/a", b"1", makepath=True)
            watcher = Watcher(self, "tree", "/quiet")
            watcher.wait_for_output("a = 1\n")

            def get_read_count():
                with socket.create_connection((HOST, self.fleet.zookeeper_port)) as server:
                    server.sendall(b"mntr")
                    counters = server.makefile().read()
                return re.search(r"cnt_quiet_read_per_namespace\s+(\d+)", counters)[1]

            before = get_read_count()
            client.set("/quiet/a", b"1")
            wait_until(lambda: get_read_count() != before, "the watch has fired")
            before, deadline = get_read_count(), time.monotonic() + 2.5
            wait_until(lambda: time.monotonic() > deadline, "two refresh intervals have passed")
            self.assertEqual(get_read_count(), before)
            self.assertEqual(watcher.read().count(b"---"), 1)

    def test_a_burst_of_changes_is_merged(self):
        with self.connect_to_zookeeper() as client:
            watcher, start_time = Watcher(self, "tree", "/burst"), time.monotonic()
            watcher.wait_for_output("no znode .*waiting")
            client.create("/burst")
            for i in range(200):
                client.set("/burst", b"%d" % i)
            watcher.wait_for_output("= 199\n")
        self.assertLessEqual(watcher.output.count(b"---"), 1 + 5 * (time.monotonic() - start_time))

    def test_a_new_dataset_appears(self):
        watcher = Watcher(self, "status")
        watcher.wait_for_output(DATASET)
        self.fleet.apply_spec({"dataset": "later", "services": {"b": {}}})
        self.fleet.start("b1", PROGRAMS_DIR / "lockstep-agent", "--dataset", "later",
                         "--service", "b", "--node", "b1",
                         "--data-dir", self.fleet.directory / "b1")
        watcher.wait_for_output("later: .*b1 ")

    def test_a_failure_stays_visible_and_its_output_is_escaped(self):
        watcher = Watcher(self, "status", DATASET, terminal_size=(40, 200))
        self.assertNotIn("not shown", "".join(watcher.wait_for_screen("live.*a9 ")))
        self.failure_file.write_bytes(b"noise\n" * 8 + CONTROL_SEQUENCES + b"the cause\n")
        self.addCleanup(self.fleet.run_lockstep, "rollout", DATASET, "--version", "repaired",
                        "--now")
        self.addCleanup(self.failure_file.unlink)
        failed_rollout = self.fleet.try_lockstep("rollout", DATASET, "--version", "bad")
        watcher.wait_for_screen("STOPPED.*the cause")
        watcher.resize(14, 60)
        rows = watcher.wait_for_screen(
            r"STOPPED.*FAILED.*the cause.*held \(.*to go on:.*\d+ lines not shown")
        self.assertIn("not shown", rows[-1])
        self.assertIn(f"`lockstep rollback {DATASET}`", " ".join(" ".join(rows).split()))

        self.assert_no_control_characters(re.sub(rb"\x1b\[(\?\d+[hl]|\d+;1H|[mKJH])", b"",
                                                 watcher.output))
        for output in (failed_rollout.stdout + failed_rollout.stderr,
                       self.fleet.run_lockstep("status"),
                       self.fleet.run_lockstep("status", "--json")):
            self.assertIn("the cause", output)
            self.assert_no_control_characters(output.encode())

    def test_a_tree_is_truncated_and_its_values_are_escaped(self):
        with self.connect_to_zookeeper() as client:
            client.create("/odd/controls", CONTROL_SEQUENCES + b"\0end", makepath=True)
            client.create("/odd/wide", "漢".encode() * 30)
            for i in range(30):
                client.create(f"/odd/controls/{i}")
            watcher = Watcher(self, "tree", "/odd", terminal_size=(8, 60))
            rows = watcher.wait_for_screen("wide")
            self.assertEqual(rows[-2], "└── wide = " + "漢" * 23 + "…")
            self.assertRegex(rows[2], "controls = .*end$")
            self.assertIn("27 lines not shown", rows[-1])
            for terminal_size in ((1, 1), (2, 3), (40, 100)):
                frame_count = watcher.read().count(b"\x1b[H")
                watcher.resize(*terminal_size)
                wait_until(lambda: watcher.read().count(b"\x1b[H") > frame_count,
                           "the screen is redrawn")
            watcher.wait_for_screen("── 9\n.*漢{30}")
            self.assertEqual(watcher.screen.title, "")
            for path in ("/odd", "/odd/controls"):
                self.assert_no_control_characters(self.fleet.run_lockstep("tree", path).encode())
            client.delete("/odd", recursive=True)
        self.assertEqual(watcher.wait_for_screen("no znode")[2:], [""] * 38)

    def test_the_terminal_is_restored(self):
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            watcher = Watcher(self, "status", terminal_size=(24, 80))
            watcher.wait_for_screen("live")
            watcher.process.send_signal(signal.SIGTSTP)
            os.waitpid(watcher.process.pid, os.WUNTRACED)
            wait_until(lambda: watcher.read().endswith(LEAVE_ALT_SCREEN),
                       "Ctrl-Z restores the terminal")
            watcher.process.send_signal(signal.SIGCONT)
            watcher.wait_for_screen("live")
            self.assertEqual(watcher.stop(signal_number), 130)
            self.assertTrue(watcher.output.endswith(LEAVE_ALT_SCREEN))
            self.assertEqual([watcher.output.count(ENTER_ALT_SCREEN),
                              watcher.output.count(LEAVE_ALT_SCREEN)], [2, 2])

    def test_a_closed_pipe_causes_a_silent_exit(self):
        for arguments in (["status"], ["status", "--json"], ["tree"]):
            watcher = Watcher(self, *arguments)
            watcher.wait_for_output("\n")
            watcher.close()
            self.assertEqual(watcher.process.wait(TIMEOUT_SECONDS), 0)
            self.assertEqual(watcher.process.stderr.read(), b"")

    def test_bad_input_is_refused_before_switching_screens(self):
        for arguments in (["status", "indx"], ["tree", "/a//b"]):
            watcher = Watcher(self, *arguments, terminal_size=(24, 80))
            self.assertEqual(watcher.process.wait(TIMEOUT_SECONDS), 2)
            self.assertNotIn(b"\x1b", watcher.read())

    def test_zookeeper_loss_is_reported_and_watching_resumes(self):
        with run_fleet(PROGRAMS_DIR) as self.fleet:
            self.fleet.start_dev_coordinator({"services": {"a": {}}})
            terminal_watcher = Watcher(self, "status", terminal_size=(24, 80))
            text_watcher, json_watcher = Watcher(self, "tree"), Watcher(self, "status", "--json")
            terminal_watcher.wait_for_screen("live.*no version yet")
            text_watcher.wait_for_output(DATASET)
            json_watcher.wait_for_output(DATASET)

            self.fleet.send_signal("coordinator", signal.SIGTERM)
            self.assertIn("no version yet", "".join(terminal_watcher.wait_for_screen("NO CONTACT")))
            text_watcher.wait_for_output("lost contact with ZooKeeper at")
            wait_until(lambda: not json_watcher.read_json_lines()[-1]["connected"],
                       "a line reports the disconnection")
            # Longer than any other command would wait.
            terminal_watcher.wait_for_screen(r"NO CONTACT with ZooKeeper for ([4-9]s|\d\ds|\d+m)")
            os.waitid(os.P_PID, self.fleet.get_pid("coordinator"), os.WEXITED | os.WNOWAIT)

            self.fleet.restart("coordinator")
            text_watcher.wait_for_output("contact with ZooKeeper is back\n/\n")
            self.fleet.run_lockstep("pause", DATASET)
            terminal_watcher.wait_for_screen("live.*paused by")
            wait_until(lambda: (line := json_watcher.read_json_lines()[-1])["connected"]
                       and line["datasets"][0]["paused"], "a line has the pause")
            self.assertEqual(text_watcher.output.count(b"lost contact"), 1)
