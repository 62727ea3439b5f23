// The mesh: services as layers, versions as columns, and arrows where a call is paired.
import { h, show, svg } from './dom.js';
import { count, number, percent } from './format.js';
import { arrange, pairings } from './layout.js';
import { mark, paintWith, toneOf } from './marks.js';
import { nodeChip } from './nodes.js';
import { chosen, linkTo } from './place.js';
import { drawSwarm, pitchFor } from './swarm.js';

const MOST_NAMED = 12;
const MOST_ENLARGED = 60;
const TROUBLE = ['failed', 'lost', 'absent'];

// Among tiny marks, a few nodes in trouble get large ones, which can be seen and hit.
function swarmsOf({ states }, pitch) {
  const ailing = states.filter(([node]) => TROUBLE.includes(node.state));
  if (pitch > 10 || ailing.length === 0 || ailing.flat().length > MOST_ENLARGED) return [{ states, pitch }];
  return [{ states: ailing, pitch: 14 }, { states: states.slice(ailing.length), pitch }]
    .filter((swarm) => swarm.states.length > 0);
}

function columnHead(version, dataset) {
  const role = { [dataset.retained?.version]: 'retained', [dataset.stable]: 'stable', [dataset.active?.version]: 'target' }[version];
  const share = dataset.shares[version];
  const traffic = 'retained' in dataset && share && `${percent(dataset.traffic[version] ?? 0)} traffic`;
  return h('div', { class: 'version', style: paintWith(toneOf(version)), 'data-version': version },
    h('b', {}, version || 'no data'),
    h('span', {}, [role, share ? `${percent(share)} capacity` : 'no capacity', traffic].filter(Boolean).join(' · ')));
}

function rowHead(row) {
  return h('div', { class: 'service' },
    h('b', {}, row.name),
    h('span', {}, `${number(row.done)} of ${number(row.size)} done`),
    row.shards > 1 && h('span', {}, count(row.shards, 'shard')),
    row.calls.length > 0 && h('span', {}, `calls ${row.calls.join(', ')}`));
}

function tally(row, alike) {
  const [{ state, version }] = alike;
  const find = `service:${row.name} state:${state} version:${version}`;
  return h('a', { href: linkTo({ find }), class: state }, mark(alike[0]), `${number(alike.length)} ${state}`);
}

function cellOf(row, version, named, pitch) {
  const cell = row.cells.get(version);
  const place = { 'data-service': row.name, 'data-version': version, style: paintWith(toneOf(version)) };
  if (!cell) return h('div', { class: 'cell empty', ...place }, 'none');
  if (named) {
    const label = (node) => (row.shards > 1 ? node.id : node.name);
    return h('div', { class: 'cell chips', ...place }, cell.nodes.map((node) => nodeChip(node, label(node))));
  }
  return h('div', { class: 'cell', ...place },
    h('div', { class: 'tallies' }, cell.states.map((alike) => tally(row, alike))),
    h('div', {}, swarmsOf(cell, pitch).map(() => h('canvas', { 'aria-hidden': 'true' }))));
}

// A column is about as wide as its nodes need, in steps, so that it does not tremble.
function columnWidths({ rows, versions }, named) {
  const sizes = versions.map((version) =>
    rows.reduce((sum, row) => sum + (row.cells.get(version)?.nodes.length ?? 0), 0));
  const total = Math.max(1, sizes.reduce((sum, size) => sum + size, 0));
  const weight = (size) => (named ? 1 : Math.max(1, Math.round(5 * size / total)));
  return sizes.map((size) => `minmax(min(9rem, 26vw), ${weight(size)}fr)`).join(' ');
}

// Straight down to the next row, or else around the left of the rows between.
function arrow(pairing, caller, callee) {
  const { from, to, version, paired } = pairing;
  const middle = caller.offsetLeft + caller.offsetWidth / 2;
  const side = caller.offsetLeft;
  const bend = side - Math.min(24, 8 + 4 * (to - from));
  const bottom = caller.offsetTop + caller.offsetHeight;
  const straight = to === from + 1;
  const [x, y] = straight ? [middle, callee.offsetTop] : [side, callee.offsetTop + 16];
  const line = straight ? `M${x} ${bottom}V${y - 6}` : `M${x} ${bottom - 12}H${bend}V${y}H${x - 6}`;
  const head = straight ? `M${x} ${y}l-6 -9h12Z` : `M${x} ${y}l-9 -5v10Z`;
  const text = `${pairing.caller} → ${pairing.callee} ${paired ? 'is paired' : 'has no callee'} on ${version}`;
  return svg('g', { class: paired ? 'paired' : 'unpaired', role: 'img', 'aria-label': text,
                    style: paintWith(paired ? toneOf(version) : 'bad') },
    svg('title', {}, text),
    svg('path', { class: 'line', d: line }),
    svg('path', { d: head }),
    !paired && svg('text', { x: straight ? x + 12 : x + 4, y: callee.offsetTop - 9 }, `no ${pairing.callee} to call`));
}

export function showMesh(dataset, mesh, nodes) {
  const grid = arrange(mesh, nodes, dataset.target);
  const { rows, versions } = grid;
  const named = rows.every((row) => row.size <= MOST_NAMED);
  const pitch = pitchFor(nodes.length);
  show('grid', h('div', { class: 'grid', style: `grid-template-columns: fit-content(10rem) ${columnWidths(grid, named)}` },
    h('div'),
    versions.map((version) => columnHead(version, dataset)),
    rows.map((row) => [rowHead(row), versions.map((version) => cellOf(row, version, named, pitch))])));

  const boxes = document.querySelectorAll('#grid .cell');
  const box = (row, column) => boxes[row * versions.length + column];
  rows.forEach((row, r) => versions.forEach((version, column) => {
    box(r, column).querySelectorAll('canvas').forEach((canvas, index) => {
      const swarm = swarmsOf(row.cells.get(version), pitch)[index];
      drawSwarm(canvas, swarm.states, swarm.pitch, chosen('node'));
    });
  }));
  show('pairings', pairings(grid, dataset.shares).map((pairing) =>
    arrow(pairing, box(pairing.from, pairing.column), box(pairing.to, pairing.column))));
}
