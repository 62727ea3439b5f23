"""Measures a rollout over 100 agents against Ansible swapping 100 symlinks, 10 at a time."""

import os
import subprocess
from pathlib import Path

from fleet import DATASET, run_fleet
from metrics import Metric, Settings, compute_ratios, time_call

NODE_COUNT = 100
MAX_PARALLEL = 10
WARM_UP_ROLLOUTS = 20  # For ZooKeeper's JVM.

PLAYBOOK = f"""
- hosts: all
  gather_facts: false
  serial: {MAX_PARALLEL}
  tasks:
    - ansible.builtin.file:
        src: "{{{{ target }}}}"
        dest: "{{{{ playbook_dir }}}}/{{{{ inventory_hostname }}}}"
        state: link
"""

INVENTORY = f"""
[fleet]
host[1:{NODE_COUNT}]
[fleet:vars]
ansible_connection=local
ansible_python_interpreter=/usr/bin/python3
"""


def run_ansible(directory: Path, target: Path) -> None:
    """Uses Ansible's fastest setup: no SSH, no facts, pipelining on, and no data to copy."""
    environment = {**os.environ, "ANSIBLE_HOME": str(directory), "ANSIBLE_PIPELINING": "1",
                   "ANSIBLE_LOCAL_TEMP": str(directory / "local"), "LC_ALL": "C.UTF-8",
                   "ANSIBLE_REMOTE_TMP": str(directory / "remote")}
    subprocess.run(["ansible-playbook", "-i", "hosts", "-f", str(MAX_PARALLEL), "play.yml",
                    "-e", f"target={target}"], cwd=directory, env=environment, check=True,
                   stdin=subprocess.DEVNULL, capture_output=True)


def measure(settings: Settings) -> list[Metric]:
    lockstep_seconds: list[float] = []
    ansible_seconds: list[float] = []
    node_numbers = range(1, NODE_COUNT + 1)
    with run_fleet(settings.build_dir / "bin") as fleet:
        fleet.start_dev_coordinator({"services": {"a": {"max_parallel": MAX_PARALLEL}}})
        for number in node_numbers:
            fleet.start_agent(f"a-{number}", "--service", "a")
        fleet.wait_for_agents()
        ansible_directory = fleet.directory / "ansible"
        ansible_directory.mkdir()
        (ansible_directory / "play.yml").write_text(PLAYBOOK)
        (ansible_directory / "hosts").write_text(INVENTORY)

        for round_index in range(WARM_UP_ROLLOUTS + settings.round_count):
            source = fleet.directory / "sources" / str(round_index)
            source.mkdir(parents=True)
            (source / "data").write_text(str(round_index))
            elapsed = time_call(
                lambda: fleet.run_lockstep("rollout", DATASET, "--from", f"a={source}"))
            if round_index < WARM_UP_ROLLOUTS:
                continue
            lockstep_seconds.append(elapsed)
            ansible_seconds.append(time_call(lambda: run_ansible(ansible_directory, source)))
            for number in node_numbers:
                for link in (fleet.get_current_link(f"a-{number}"),
                             ansible_directory / f"host{number}"):
                    if (link / "data").read_text() != str(round_index):
                        raise RuntimeError(f"{link} was not swapped")

    return [
        Metric("lockstep", "lockstep rollout", "ms",
               [1000 * duration for duration in lockstep_seconds]),
        Metric("ansible", "ansible-playbook", "ms",
               [1000 * duration for duration in ansible_seconds]),
        Metric("ratio", "Ansible / Lockstep", "times",
               compute_ratios(ansible_seconds, lockstep_seconds), "20 or more"),
    ]
