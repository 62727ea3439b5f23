// @ts-check
// The verdict of the analysis, and each service's error rate and latency over time by version.
import { h, show, svg } from './dom.js';
import { clock, count, day, number, percent, prose } from './format.js';
import { paintWith, toneOf } from './marks.js';
import { chosen, linkTo } from './place.js';

/**
 * The requests of one service on one version. `p90Ms` is the upper bound of a histogram bucket, or
 * null if the p90 exceeds the highest bound.
 * @typedef {[requestCount: number, errorCount: number, p90Ms: number | null]} Counts
 */
/** @typedef {'stable' | 'target'} Role */
/**
 * @typedef {object} Series
 * @property {Counts | null} total Null if there were no requests.
 * @property {(Counts | null)[]} samples One for each of `TrafficPanel.intervals`.
 */
/** @typedef {{name: string} & Record<Role, Series>} ServiceTraffic */
/**
 * @typedef {object} TrafficPanel
 * @property {Record<Role, string>} versions
 * @property {string | null} verdict Null if the coordinator did not read the final verdict.
 * @property {string} evidence
 * @property {string | null} outcome Null while the rollout is active.
 * @property {number} max_latency_ms The highest bound of the histogram.
 * @property {[startMs: number, endMs: number][]} intervals
 * @property {ServiceTraffic[]} services
 */
/**
 * @typedef {object} Metric
 * @property {string} title
 * @property {number} minAxisLimit
 * @property {(counts: Counts) => number} getValue
 * @property {(value: number) => string} formatValue
 * @property {(counts: Counts) => string} formatTotal
 */
/** @typedef {{start: number, end: number}} TimeRange In milliseconds since the epoch. */

/** @type {Role[]} In drawing order: the dashed line must remain visible on the solid line. */
const ROLES = ['target', 'stable'];
const RANGES_MS = new Map([['1m', 60e3], ['15m', 900e3], ['all', Infinity]]);
const MIN_RANGE_MS = 10e3;
const CHART_HEIGHT = 100;
const MARGIN = { top: 8, right: 4, bottom: 22, left: 54 };
const MIN_CHART_WIDTH = 220;
// These two repeat the padding of `section` and the gap of `.traffic-charts` in style.css.
const SECTION_PADDING = 32;
const COLUMN_GAP = 24;
const VERDICT_STYLES = new Map([
  ['worse', { symbol: '✕', tone: 'bad' }],
  ['no worse', { symbol: '✓', tone: 'good' }],
  ['inconclusive', { symbol: '?', tone: 'warn' }],
]);

/** @param {number} milliseconds */
function formatLatency(milliseconds) {
  const [value, unit] = milliseconds < 1000 ? [milliseconds, 'ms'] : [milliseconds / 1000, 's'];
  return `${Number(value.toPrecision(3))} ${unit}`;
}

/**
 * @param {number} maxLatencyMs
 * @returns {Metric[]}
 */
function createMetrics(maxLatencyMs) {
  return [{
    title: 'Error rate',
    minAxisLimit: 0.01,
    getValue: ([requestCount, errorCount]) => errorCount / requestCount,
    formatValue: percent,
    formatTotal: ([requestCount, errorCount]) =>
      `${percent(errorCount / requestCount)} (${number(errorCount)} of ${count(requestCount, 'request')})`,
  }, {
    title: 'Latency (p90)',
    minAxisLimit: 5,
    getValue: ([, , p90Ms]) => p90Ms ?? maxLatencyMs,
    formatValue: formatLatency,
    formatTotal: ([, , p90Ms]) => `${p90Ms === null ? '>' : '≤'} ${formatLatency(p90Ms ?? maxLatencyMs)}`,
  }];
}

/**
 * Returns the lowest 1, 2 or 5 times a power of 10 that is at least `value`.
 * @param {number} value Positive.
 */
function roundUpAxisLimit(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((factor) => factor * power >= value) ?? 10);
}

/**
 * @param {Role} role
 * @param {string} version
 * @param {string} pathData
 */
function renderLine(role, version, pathData) {
  return svg('path', { class: `series ${role}`, style: paintWith(toneOf(version)), d: pathData });
}

/**
 * An interval without requests is a gap in its line.
 * @param {TrafficPanel} panel
 * @param {ServiceTraffic} service
 * @param {Metric} metric
 * @param {TimeRange} range
 * @param {number} width In CSS pixels.
 */
function renderChart({ intervals, versions }, service, metric, range, width) {
  const stepsByRole = ROLES.map((role) => intervals.flatMap(([start, end], index) => {
    const counts = service[role].samples[index];
    if (!counts || end <= range.start) return [];
    return [{ start: Math.max(start, range.start), end, value: metric.getValue(counts) }];
  }));
  const limit = roundUpAxisLimit(Math.max(metric.minAxisLimit, ...stepsByRole.flat().map((step) => step.value)));
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, CHART_HEIGHT - MARGIN.bottom];
  /** @param {number} time */
  const getX = (time) => (left + (right - left) * (time - range.start) / (range.end - range.start)).toFixed(1);
  /** @param {number} value */
  const getY = (value) => (bottom - (bottom - MARGIN.top) * value / limit).toFixed(1);
  const label = `${metric.title} of ${service.name} over time`;
  return svg('svg', { class: 'chart', viewBox: `0 0 ${width} ${CHART_HEIGHT}`, role: 'img', 'aria-label': label },
    [0, limit / 2, limit].map((value) => [
      svg('path', { class: 'rule', d: `M${left} ${getY(value)}H${right}` }),
      svg('text', { x: left - 6, y: getY(value), dy: 4, 'text-anchor': 'end' }, metric.formatValue(value)),
    ]),
    svg('text', { x: left, y: CHART_HEIGHT - 4 }, clock(range.start)),
    svg('text', { x: right, y: CHART_HEIGHT - 4, 'text-anchor': 'end' }, clock(range.end)),
    ROLES.map((role, roleIndex) => renderLine(role, versions[role],
      stepsByRole[roleIndex].map(({ start, end, value }, index, steps) =>
        `${steps[index - 1]?.end === start ? 'V' : `M${getX(start)} `}${getY(value)}H${getX(end)}`).join(''))));
}

/**
 * The legend also has the totals, so that it is the text alternative of the chart.
 * @param {TrafficPanel} panel
 * @param {ServiceTraffic} service
 * @param {Metric} metric
 */
function renderLegend({ versions }, service, metric) {
  return ROLES.map((role) => {
    const { total } = service[role];
    return h('p', { 'data-role': role },
      svg('svg', { class: 'line-sample', viewBox: '0 0 26 8', 'aria-hidden': 'true' },
        renderLine(role, versions[role], 'M2 4H24')),
      `${role} ${versions[role]}: `, h('b', {}, total ? metric.formatTotal(total) : 'no requests'));
  });
}

/** @param {TrafficPanel} panel */
function renderVerdict({ verdict, evidence, outcome, versions }) {
  const style = VERDICT_STYLES.get(verdict ?? '');
  const { symbol, tone } = style ?? { symbol: '○', tone: 'muted' };
  const fallbackText = verdict === null ? 'see the history for the verdict' : `no verdict${outcome ? '' : ' yet'}`;
  return h('p', { id: 'verdict' },
    h('b', { style: paintWith(tone) }, h('span', { 'aria-hidden': 'true' }, `${symbol} `),
      `${versions.target}: ${style ? verdict : fallbackText}`),
    evidence && [' · ', prose(evidence)]);
}

/**
 * Hides the section if `panel` is empty.
 * @param {TrafficPanel | {versions?: undefined}} panel
 * @param {number} now The coordinator's time, in milliseconds since the epoch.
 */
export function showTraffic(panel, now) {
  if (!panel.versions) return show('traffic');
  const { intervals, outcome, services } = panel;
  const rangeName = RANGES_MS.has(chosen('traffic_range')) ? chosen('traffic_range') : 'all';
  const lastSampleEnd = intervals.at(-1)?.[1] ?? now;
  // The time axis stops with the analysis, so that its last samples stay in view.
  const end = outcome || panel.verdict === 'worse' ? lastSampleEnd : Math.max(lastSampleEnd, now);
  const duration = Math.min(RANGES_MS.get(rangeName) ?? Infinity, end - (intervals[0]?.[0] ?? end));
  const range = { start: end - Math.max(duration, MIN_RANGE_MS), end };
  // An empty section is hidden and has no width, so this measures its parent.
  const contentWidth = (document.getElementById('traffic')?.parentElement?.clientWidth ?? 0) - SECTION_PADDING;
  const columnCount = contentWidth >= 2 * MIN_CHART_WIDTH + COLUMN_GAP ? 2 : 1;
  const width = Math.max(MIN_CHART_WIDTH, (contentWidth + COLUMN_GAP) / columnCount - COLUMN_GAP);
  const metrics = createMetrics(panel.max_latency_ms);
  const date = day(end) === day(now) ? '' : ` on ${day(end)}`;
  return show('traffic',
    h('div', { class: 'heading' },
      h('h2', {}, 'Traffic ',
        h('small', {}, outcome ? `of the last rollout (${outcome})${date}, in UTC` : 'on the sampled nodes, in UTC')),
      services.length > 0 && h('nav', { 'aria-label': 'Traffic range' }, [...RANGES_MS.keys()].map((name) =>
        h('a', { href: linkTo({ traffic_range: name }), 'aria-current': name === rangeName && 'true' }, name)))),
    renderVerdict(panel),
    services.length === 0
      ? h('p', { class: 'muted' }, 'No requests were recorded.')
      : h('div', { class: 'scroll traffic-charts', tabindex: 0, style: `--column-count: ${columnCount}` },
        services.map((service) => metrics.map((metric) =>
          h('figure', { 'data-service': service.name },
            h('figcaption', {}, h('b', {}, service.name), ` · ${metric.title}`),
            renderChart(panel, service, metric, range, width),
            renderLegend(panel, service, metric))))));
}
