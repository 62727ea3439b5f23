// Sorts a dataset's nodes into a grid: a row for each service and a column for each version. Pure.
import { STATES } from './marks.js';

const baseName = (service) => service.split('@')[0];

// A node that has no data yet is on version "". A node's standby is a second entry, which follows it.
export function listNodes(mesh, roster) {
  return mesh.services.flatMap((service, s) => service.nodes.flatMap((look, n) => {
    const name = roster[s][n];
    const node = { id: `${service.name}/${name}`, name, service: service.name, ...mesh.looks[look] };
    return node.standby ? [node, { ...node, ...node.standby, state: 'standby' }] : [node];
  }));
}

function addNode(row, node) {
  if (!row.cells.has(node.version)) row.cells.set(node.version, { byState: {}, serving: new Set() });
  const cell = row.cells.get(node.version);
  (cell.byState[node.state] ??= []).push(node);
  if (node.serving) cell.serving.add(node.service);
  if (node.state !== 'standby') row.size += 1;
}

// The shards of a service share its row. Rows come callers first, and the target's column last.
export function arrange(mesh, nodes, target) {
  const rows = new Map();
  for (const service of mesh.services) {
    const name = baseName(service.name);
    if (!rows.has(name)) {
      rows.set(name, { name, calls: service.calls, shards: 0, size: 0, done: 0, cells: new Map() });
    }
    rows.get(name).shards += 1;
    rows.get(name).done += service.done;
  }
  for (const node of nodes) addNode(rows.get(baseName(node.service)), node);
  for (const cell of [...rows.values()].flatMap((row) => [...row.cells.values()])) {
    cell.states = Object.keys(STATES).map((state) => cell.byState[state]).filter(Boolean);
    cell.nodes = cell.states.flat();
  }
  const others = new Set(nodes.map((node) => node.version));
  others.delete(target);
  return { rows: [...rows.values()], versions: [...[...others].sort(), ...(target ? [target] : [])] };
}

// A call is paired on a version if the caller serves it, and so does each shard of the callee.
export function pairings({ rows, versions }, shares) {
  const places = new Map(rows.map((row, index) => [row.name, index]));
  const serving = (row, version) => row.cells.get(version)?.serving.size ?? 0;
  return rows.flatMap((caller, from) => caller.calls.flatMap((name) => {
    const to = places.get(name);
    return versions.flatMap((version, column) => {
      const paired = serving(rows[to], version) === rows[to].shards;
      // If the version carries traffic even so, the callee was added later and has no part in it.
      if (!serving(caller, version) || (!paired && shares[version])) return [];
      return [{ from, to, column, version, paired, caller: caller.name, callee: name }];
    });
  }));
}
