// How a node is drawn. Its shape tells its phase, and its colour repeats the version of its column.
import { svg } from './dom.js';

// Paths in a square of 10, filled by the even-odd rule.
const SQUARE = 'M0 0H10V10H0Z';
const FRAME = `${SQUARE}M1.6 1.6H8.4V8.4H1.6Z`;
const ARROW_DOWN = 'M0 0H10L5 10Z';
const DIAMOND = 'M5 -.5L10.5 5L5 10.5L-.5 5Z';
const HOLLOW_DIAMOND = `${DIAMOND}M5 2L8 5L5 8L2 5Z`;
const ARROW_UP = 'M5 0L10 10H0Z';
const BAR = 'M0 3.5H10V6.5H0Z';
const HALF_FILLED_FRAME = `${SQUARE}M1.6 1.6H8.4L1.6 8.4Z`;
const CROSS = 'M0 2L2 0L5 3L8 0L10 2L7 5L10 8L8 10L5 7L2 10L0 8L3 5Z';
const circle = (r) => `M${5 - r} 5a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0Z`;

// In the order in which they are listed: trouble first. `tone` replaces the version's colour.
export const STATES = {
  failed: { path: CROSS, tone: 'bad' },
  lost: { path: circle(5) + circle(3.2), tone: 'bad' },
  absent: { path: circle(5) + circle(3.2) + circle(1.5), tone: 'muted' },
  swapping: { path: DIAMOND, tone: 'text' },
  queued: { path: HOLLOW_DIAMOND, tone: 'text' },
  withdrawing: { path: HOLLOW_DIAMOND + circle(1.2), tone: 'text' },
  opening: { path: ARROW_UP },
  leaving: { path: 'M0 0L10 5L0 10Z', tone: 'muted' },
  drained: { path: BAR, tone: 'muted' },
  closed: { path: FRAME },
  fetching: { path: ARROW_DOWN },
  serving: { path: SQUARE },
  standby: { path: HALF_FILLED_FRAME },
};

const TONES = [0, 1, 2, 3, 4].map((index) => `version-${index}`);
const tones = new Map();

// Gives colours to the first few of `versions`. One that has a colour keeps it.
export function assignTones(versions) {
  const wanted = [...new Set(versions.filter(Boolean))].slice(0, TONES.length);
  for (const version of tones.keys()) {
    if (!wanted.includes(version)) tones.delete(version);
  }
  for (const version of wanted.filter((each) => !tones.has(each))) {
    tones.set(version, TONES.find((tone) => ![...tones.values()].includes(tone)));
  }
}

export const toneOf = (version) => tones.get(version) ?? 'muted';

export const paintWith = (tone) => `color: var(--${tone})`;

const toneOfNode = ({ state, version }) => STATES[state].tone ?? toneOf(version);

export function mark(node) {
  return svg('svg', { class: 'mark', viewBox: '0 0 10 10', 'aria-hidden': 'true',
                      style: paintWith(toneOfNode(node)) },
    svg('path', { d: STATES[node.state].path }));
}

// Returns a function that draws that kind of node, `size` pixels wide, at a place on the canvas.
export function stampFor(context, node, size) {
  const sprite = new OffscreenCanvas(size, size);
  const pen = sprite.getContext('2d');
  pen.fillStyle = getComputedStyle(context.canvas).getPropertyValue(`--${toneOfNode(node)}`);
  pen.scale(size / 10, size / 10);
  pen.fill(new Path2D(STATES[node.state].path), 'evenodd');
  const image = sprite.transferToImageBitmap();
  return (x, y) => context.drawImage(image, x, y);
}
