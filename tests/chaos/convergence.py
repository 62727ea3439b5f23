"""Checks that the fleet converges on one version once the faults and commands have stopped."""

import signal

from deployment import Deployment
from fleet import DATASET, get_agent_name
from load import Load


def wait_for_convergence(deployment: Deployment, load: Load) -> str:
    """Returns the version on which the fleet converged."""
    fleet, mesh = deployment.fleet, deployment.mesh
    version = ""

    def has_converged() -> bool:
        nonlocal version
        status = deployment.get_status()
        if not status or status["state"] != "steady" or status["waiting"] or status["locks"]:
            return False
        version = status["stable"]
        return status["updated"] == version and len(status["nodes"]) == len(mesh.nodes) and all(
            (node["state"], node["version"], node["slot"]) == ("serving", version, None)
            for node in status["nodes"])

    fleet.wait_until(has_converged, "ZooKeeper shows every node serving the stable version")

    # Check the nodes directly too, independently of ZooKeeper.
    for node in mesh.nodes.values():
        content = (fleet.get_current_link(node.name) / "data").read_text()
        if content != f"{node.service_id} {version}":
            raise RuntimeError(f"{node.name} reports {version}, but its data is {content!r}")
    journal_offset = len(mesh.read_journal())
    fleet.wait_until(lambda: {actor for actor, event, _ in mesh.read_journal()[journal_offset:]
                              if event == "request"} == set(mesh.nodes), "every node has traffic")
    if deployment.is_blue_green:
        fleet.wait_for_unload()
        loaded_versions = {
            node: ", ".join(process.version for process in fleet.list_service_processes(node))
            for node in mesh.nodes}
    else:
        loaded_versions = {actor: subject for actor, event, subject in mesh.read_journal()
                           if event == "reload"}
    if set(loaded_versions.values()) != {version}:
        raise RuntimeError(f"{DATASET} reports {version}, but the servers have {loaded_versions}")
    load.wait_for_more_responses()
    return version


def count_processes_after_leaving(deployment: Deployment) -> int:
    """Makes the nodes leave, callers first. Counts the remaining supervisors and services."""
    fleet = deployment.fleet
    for agent in map(get_agent_name, deployment.mesh.nodes):
        fleet.send_signal(agent, signal.SIGTERM)
        if exit_code := fleet.reap(agent):
            raise RuntimeError(f"{agent} exited with code {exit_code} when it left")
    return len(fleet.list_exec_processes())
