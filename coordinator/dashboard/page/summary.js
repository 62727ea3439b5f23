// The first things to read: what each dataset is doing, how far it is, and its capacity.
import { h, show } from './dom.js';
import { elapsed, listSome, number, percent, prose } from './format.js';
import { paintWith, toneOf } from './marks.js';
import { linkTo } from './place.js';

// A sign and a tone, so that neither has to be relied on alone.
function moodOf({ state, motion, below_floor: low }) {
  if (low || motion === 'blocked') return ['!', 'bad'];
  if (motion === 'parked' || motion === 'waiting') return ['‖', 'warn'];
  if (state === 'rolling back') return ['←', 'warn'];
  if (state === 'steady') return ['✓', 'good'];
  return state === 'empty' ? ['○', 'muted'] : ['→', 'busy'];
}

export function stateText({ state, motion, below_floor: low }) {
  if (low) return `${state}, short of capacity`;
  return motion === 'blocked' && state.startsWith('rolling') ? `${state}, held` : state;
}

function badge(dataset) {
  const [sign, tone] = moodOf(dataset);
  return h('span', { class: 'badge', style: paintWith(tone) },
    h('span', { 'aria-hidden': 'true' }, `${sign} `), h('span', { class: 'state' }, stateText(dataset)));
}

export function showDatasets(datasets, shown) {
  show('datasets', datasets.map((dataset) =>
    h('a', { href: linkTo({ dataset: dataset.name, node: '', find: '' }),
             'aria-current': dataset.name === shown && 'page' },
      dataset.name, ' ', badge(dataset))));
}

function versions({ stable, target, active }) {
  const label = (version) => h('span', { style: paintWith(toneOf(version)) }, version);
  if (!target) return 'no version yet';
  if (!active) return label(target);
  return [stable && stable !== target ? [label(stable), ' → '] : 'to ', label(target)];
}

function remarks(dataset, now) {
  const { active, waiting, paused } = dataset;
  return [
    active && `asked for by ${active.requested_by}, ${elapsed(now - Date.parse(active.requested_at))} ago`,
    dataset.step,
    waiting && `next: ${waiting.version}`,
    paused && !active && `paused by ${paused.by}: no rollout starts until \`lockstep resume ${dataset.name}\``,
    dataset.pin_text,
    ...dataset.blue_green_notices ?? [],
    dataset.order === 'queue' && `queue order; steward: ${dataset.steward ?? 'none'}`,
    dataset.gate === 'observe' && 'gates only observe, so requests may mix versions',
    dataset.gateways_count > 0 && `gateways: ${listSome(dataset.gateways, dataset.gateways_count)}`,
  ].filter(Boolean).join(' · ');
}

function figure(id, value, caption, meter, alarming = false) {
  return h('div', { id, class: alarming ? 'figure alarming' : 'figure' },
    h('b', {}, value), meter, h('span', {}, caption));
}

export function meter(fraction, tone, limit) {
  return h('div', { class: 'meter', style: paintWith(tone) },
    h('div', { style: `width: ${100 * fraction}%` }),
    limit > 0 && h('i', { style: `left: ${100 * limit}%` }));
}

export function showSummary(dataset, now) {
  const { capacity, min_capacity: floor, below_floor: low, done, size, target } = dataset;
  show('summary',
    h('div', { class: 'headline' },
      h('h1', {}, dataset.name, ' ', badge(dataset), ' ', h('span', { class: 'versions' }, versions(dataset))),
      h('p', { class: 'muted' }, prose(remarks(dataset, now)))),
    target && dataset.state !== 'damaged' && [
      figure('done', `${number(done)} of ${number(size)}`, 'nodes serve the target',
        meter(size ? done / size : 0, toneOf(target))),
      figure('headroom', percent(capacity), `capacity, ${low && floor > 0 ? 'BELOW the floor of' : 'floor'} ${percent(floor)}`,
        meter(capacity, low ? 'bad' : 'good', floor), low),
    ]);
}
