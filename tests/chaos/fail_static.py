"""Fail-static check: without ZooKeeper, a node and the gateway restart from their local state."""

import json
import signal

from deployment import Deployment
from fleet import DATASET, get_agent_name, send_http_request, is_listening
from mesh import GATEWAY
from phase_kills import record_outage


def check_restart_without_zookeeper(deployment: Deployment, preferred_node: str) -> None:
    nodes = list(deployment.mesh.nodes)
    start_index = nodes.index(preferred_node)
    # A node that is swapping only shows that it stays closed, so find one that was open.
    if not any(_restart_node(deployment, node)
               for node in nodes[start_index:] + nodes[:start_index]):
        raise RuntimeError("no node was open when ZooKeeper went down")

    _kill_agent_and_sidecar(deployment, GATEWAY)
    deployment.fleet.restart(get_agent_name(GATEWAY))
    deployment.fleet.wait_until(lambda: is_listening(deployment.mesh.gateway_port),
                                "the gateway has restarted without ZooKeeper")
    _check_response(200, deployment.mesh.gateway_port, {}, "the gateway")


def _restart_node(deployment: Deployment, name: str) -> bool:
    """Restarts the agent, sidecar and service of `name`. Returns whether the node was open."""
    fleet, node = deployment.fleet, deployment.mesh.nodes[name]
    _kill_agent_and_sidecar(deployment, name)
    state = fleet.read_local_state(name)
    was_open = state["door"] in ("opening", "serving")
    if deployment.is_blue_green:
        _restart_exec_processes(deployment, name)
    else:
        fleet.kill(name)
        fleet.restart(name)
        fleet.restart(get_agent_name(name))
        fleet.wait_until(lambda: is_listening(node.admin_port), f"the service of {name} listens")
    fleet.wait_until(lambda: is_listening(node.gate_port),
                     f"{name} has restarted without ZooKeeper")
    _check_response(200 if was_open else 425, node.gate_port,
                    {"Lockstep-Version": f"{DATASET}={state['version']}"}, name)
    return was_open


def _restart_exec_processes(deployment: Deployment, node: str) -> None:
    """Kills the supervisors and service processes of `node`, and restarts its killed agent."""
    fleet = deployment.fleet
    service_processes = fleet.list_service_processes(node)
    supervisor_pids = {process.parent_pid for process in service_processes}
    supervisors = [process for process in fleet.list_exec_processes()
                   if process.pid in supervisor_pids]
    with record_outage(deployment.mesh, node, service_processes):
        for process in supervisors + service_processes:
            process.send_signal(signal.SIGKILL)
        fleet.restart(get_agent_name(node))


def _kill_agent_and_sidecar(deployment: Deployment, member: str) -> None:
    deployment.fleet.kill(get_agent_name(member))
    deployment.fleet.kill_haproxy(member)


def _check_response(expected_status: int, port: int, headers: dict[str, str], name: str) -> None:
    actual_status, body, reply_headers = send_http_request(port, "/fail-static", headers=headers)
    if actual_status != expected_status:
        raise RuntimeError(f"restarted without ZooKeeper, {name} returned {actual_status} {body!r} "
                           f"to {headers or 'a request'}; expected {expected_status}")
    if expected_status != 200:
        return
    versions = {f"{DATASET}={version}" for hop in json.loads(body) for version in hop["versions"]}
    if versions != {headers.get("Lockstep-Version", reply_headers["Lockstep-Version"])}:
        raise RuntimeError(
            f"restarted without ZooKeeper, {name} responded with versions {versions}")
