// Single nodes: those that a search finds, and all that is known of the one that is selected.
import { h, show } from './dom.js';
import { count, number, output } from './format.js';
import { mark } from './marks.js';
import { chosen, linkTo } from './place.js';

const MOST_MATCHES = 30;

export function nodeChip(node, label) {
  const idle = !node.serving && node.state === 'fetching';
  const stateText = node.state === 'standby' ? `standby, ${node.phase}` : node.state;
  return h('a', { class: `chip ${node.state}`, href: linkTo({ node: node.id }), 'data-node': node.id,
                  'aria-current': node.id === chosen('node') && 'true' },
    mark(node), h('b', {}, label), h('span', {}, idle ? 'fetching, closed' : stateText));
}

// A word is looked for anywhere, unless it is "service:", "state:" or "version:" and a whole value.
function testFor(word) {
  const [, field, value] = word.match(/^(service|state|version):(.*)$/) ?? [];
  if (field) return (node) => node[field] === value || node[field].startsWith(`${value}@`);
  const part = word.toLowerCase();
  return (node) => `${node.id} ${node.state} ${node.version}`.toLowerCase().includes(part);
}

export function showMatches(nodes) {
  const tests = chosen('find').split(' ').filter(Boolean).map(testFor);
  if (tests.length === 0) return show('matches');
  const found = nodes.filter((node) => tests.every((test) => test(node)))
    .filter((node, index, matches) => node.id !== matches[index - 1]?.id);
  return show('matches',
    h('div', { class: 'heading' },
      h('span', { class: 'muted' }, `${count(found.length, 'node')} found`,
        found.length > MOST_MATCHES && `; these are the first ${MOST_MATCHES}`),
      h('a', { href: linkTo({ find: '' }) }, 'Clear')),
    h('div', { class: 'chips' }, found.slice(0, MOST_MATCHES).map((node) => nodeChip(node, node.id))));
}

export function showNode(node) {
  const id = chosen('node');
  if (!id) return show('node');
  const facts = [
    node?.address,
    node?.zone && `zone ${node.zone}`,
    node?.fetch_text,
    node?.unstamped && `${number(node.unstamped)} unstamped requests`,
  ];
  return show('node',
    h('div', { class: 'heading' },
      h('span', {}, node && mark(node), h('b', {}, id), ' ', node ? node.text : 'is not on record'),
      h('a', { href: linkTo({ node: '' }) }, 'Close')),
    h('div', { class: 'muted' }, facts.filter(Boolean).join(' · ')),
    node?.failure && [h('div', {}, node.failure.message), output(node.failure.output)]);
}
