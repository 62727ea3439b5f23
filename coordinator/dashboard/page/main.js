// Keeps the latest panels from the coordinator, and redraws what they or the reader's choices change.
import { showCapacity } from './capacity.js';
import { showContact, troubleWith } from './contact.js';
import { reveal, show } from './dom.js';
import { prose } from './format.js';
import { showHistory } from './history.js';
import { listNodes } from './layout.js';
import { assignTones } from './marks.js';
import { showMesh } from './mesh.js';
import { showMatches, showNode } from './nodes.js';
import { choose, chosen, linkTo } from './place.js';
import { Poller } from './poll.js';
import { showFetches, showHolds, showLocks } from './reasons.js';
import { showDatasets, showSummary, stateText } from './summary.js';
import { listenToSwarms } from './swarm.js';
import { showTraffic } from './traffic.js';
import { startTree } from './tree.js';

const finder = document.getElementById('find-node');

let panels = {};
let latest = null; // The head of the last answer that had panels.
let seen = null;

function address() {
  const have = Object.entries(latest?.tags ?? {}).map((entry) => entry.join(':')).join(',');
  return `api/update?${new URLSearchParams({ dataset: chosen('dataset'), node: chosen('node'), have })}`;
}

function absence() {
  if (panels.fleet.datasets.length > 0) return `There is no dataset "${chosen('dataset')}".`;
  return prose('There are no datasets. Create one with `lockstep apply SPEC.json`.');
}

// `changed` has the panels that are new. With all of them, everything is drawn.
function draw(changed) {
  if (!latest) return;
  const { fleet, dataset, mesh, roster, capacity, traffic, history } = panels;
  showDatasets(fleet.datasets, dataset?.name);
  show('notice', !dataset && absence());
  document.querySelector('main').hidden = !dataset;
  if (!dataset) return;
  const charted = capacity.samples.flatMap(([, shares]) => Object.keys(shares ?? {})).reverse();
  assignTones([dataset.stable, dataset.target, ...mesh.looks.map((look) => look.version),
    ...mesh.looks.map((look) => look.standby?.version), ...Object.values(traffic.versions ?? {}), ...charted]);
  showSummary(dataset, latest.now);
  showHolds(dataset);
  showFetches(dataset);
  showLocks(fleet.locks);
  if (changed.dataset || changed.mesh || changed.roster) {
    const nodes = listNodes(mesh, roster);
    showMatches(nodes);
    showMesh(dataset, mesh, nodes);
  }
  showCapacity(capacity, latest.now);
  showTraffic(traffic, latest.now);
  if (changed.history) showHistory(history, latest.now);
}

function onAnswer(answer) {
  const head = answer?.head ?? null;
  if (head?.contact === 'live') {
    panels = Object.fromEntries(Object.keys(head.tags).map((name) => [name, answer.panels[name] ?? panels[name]]));
    latest = head;
    seen = { there: head.now - head.age, here: Date.now() - head.age };
    // The coordinator's pick would otherwise change under the reader.
    if (panels.dataset && !chosen('dataset')) window.history.replaceState(null, '', linkTo({ dataset: panels.dataset.name }));
    draw(answer.panels);
    showNode(head.node);
    reveal('node', chosen('node'));
  }
  showContact(head, panels.fleet, seen);
  const news = troubleWith(head)?.label ?? (panels.dataset && `${panels.dataset.name}: ${stateText(panels.dataset)}`);
  document.title = news ? `${news} · Lockstep` : 'Lockstep';
}

const poller = new Poller(address, onAnswer);

addEventListener('hashchange', () => {
  if (finder.value !== chosen('find')) finder.value = chosen('find');
  draw(panels);
  reveal('matches', chosen('find'));
  poller.askNow();
});
addEventListener('resize', () => draw(panels));
matchMedia('(prefers-color-scheme: dark)').addEventListener('change', () => draw(panels));
// A page out of view is not updated, so neither its tab nor its first moment back may look live.
document.addEventListener('visibilitychange', () => {
  if (!document.hidden) return;
  document.title = 'Lockstep';
  showContact({ contact: 'loading' }, panels.fleet, seen);
});
finder.addEventListener('input', () => choose({ find: finder.value }));
finder.value = chosen('find');
listenToSwarms(document.getElementById('mesh'));
startTree();
poller.askNow();
