"""Sends terminal input to a command under `lockstep lock`. The argument is lockstep's path."""

import os
import pty
import signal
import sys

CHILD_SCRIPT = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGUSR1})
print("read", open("/dev/tty").readline().strip().upper(), flush=True)
signal.sigwait({signal.SIGINT})
print("interrupted", flush=True)
signal.sigwait({signal.SIGUSR1})
sys.exit(8 if signal.SIGINT in signal.sigpending() else 7)
"""

child_pid, terminal_fd = pty.fork()
if child_pid == 0:
    os.execv(sys.argv[1], ["lockstep", "lock", "x", "--", sys.executable, "-c", CHILD_SCRIPT])


def wait_for_output(text):
    output = b""
    while text not in output:
        output += os.read(terminal_fd, 100)


os.write(terminal_fd, b"hello\n")
wait_for_output(b"read HELLO")
# While stopped, lockstep cannot forward SIGINT before the command gets it from the terminal.
os.kill(child_pid, signal.SIGSTOP)
os.waitpid(child_pid, os.WUNTRACED)
os.write(terminal_fd, b"\x03")
wait_for_output(b"interrupted")
os.kill(child_pid, signal.SIGCONT)
os.kill(child_pid, signal.SIGUSR1)
exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
assert exit_code == 7, f"exit code {exit_code}; 8 means that Ctrl-C came twice"
