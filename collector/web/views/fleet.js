const FLEET_ROWS = '1000';

/** Shows the hosts' health, the outliers, the stacks' quality, the runtimes and missing debuginfo. */
class FleetView {
  /** @param {Source} source */
  constructor(source) {
    this.status = new Panel(source, 'health', 'Health');
    this.hosts = new Panel(source, 'hosts', 'Hosts');
    this.quality = new Panel(source, 'quality', 'Stack quality');
    this.losses = new Panel(source, 'losses', 'Losses');
    this.runtimes = new Panel(source, 'runtimes', 'Runtimes');
    this.runtimes.element.hidden = true;
    this.quick = new QuickRanges();
    this.outliers = new Panel(source, 'outliers', 'Outliers', this.quick.element);
    this.missing = new Panel(source, 'missing', 'Missing debuginfo');
    this.element = h(
      'div',
      { class: 'stack' },
      this.status.element,
      this.outliers.element,
      this.hosts.element,
      h('div', { class: 'sides' }, this.quality.element, this.losses.element),
      this.runtimes.element,
      this.missing.element,
    );
  }

  /** @param {URLSearchParams} state */
  update(state) {
    this.quick.update(state);
    this.status.load('status', new URLSearchParams(), ({ body }) => this.showStatus(body));
    const parameters = reportParameters(state, { limit: FLEET_ROWS });
    this.outliers.load('outliers', withChanges(parameters, { by: 'host' }), ({ body, summary }) => {
      fill(this.outliers.caption, formatSummary(summary));
      this.outliers.tabulate(outlierColumns(summary), body, 'There are no hosts to compare.');
    });
    this.missing.load('missing', parameters, ({ body }) => {
      fill(this.missing.caption, 'add files with “farstack debuginfo add”');
      this.missing.tabulate(missingColumns(), body, 'No frame lacks a name for want of debuginfo.');
    });
  }

  /** @param {Record<string, Row[]>} status */
  showStatus(status) {
    fill(this.status.caption, 'of all stored data; the filters apply to outliers and debuginfo');
    fill(this.status.content, healthTiles(status));
    for (const panel of [this.hosts, this.quality, this.losses]) panel.showMessage('');
    this.hosts.tabulate(hostColumns(), status.hosts, 'No agent has sent anything yet.');
    this.quality.tabulate(
      [
        { key: 'event', title: 'Event' },
        { key: 'method', title: 'Method' },
        { key: 'ending', title: 'Ending', format: endingBadge },
        numberColumn('count', 'Samples'),
        percentColumn('percent', 'Share'),
      ],
      status.stacks,
      'There are no stacks yet.',
    );
    this.losses.tabulate(
      [
        { key: 'host', title: 'Host' },
        { key: 'event', title: 'Event' },
        { key: 'reason', title: 'Reason' },
        numberColumn('count', 'Lost'),
        numberColumn('last_time', 'Latest', formatTime),
      ],
      status.losses,
      'No sample was lost.',
    );
    this.runtimes.element.hidden = !status.runtimes.length;
    this.runtimes.showMessage('');
    this.runtimes.tabulate(runtimeColumns(), status.runtimes, '');
  }
}

/** @param {Record<string, Row[]>} status */
function healthTiles({ hosts, stacks, pending }) {
  /** @type {(rows: Row[], key: string) => number} */
  const sum = (rows, key) => rows.reduce((total, row) => total + row[key], 0);
  /** @type {(title: string, value: string, isBad?: boolean) => HTMLElement} */
  const tile = (title, value, isBad) =>
    h('div', { class: isBad && 'bad' }, h('dt', {}, title), h('dd', {}, value));
  const silent = hosts.filter((row) => row.state === 'silent').length;
  const lost = sum(hosts, 'lost');
  const cutShort = sum(
    stacks.filter((row) => row.ending in ENDING_MEANINGS),
    'count',
  );
  return h(
    'dl',
    { class: 'tiles' },
    tile('Hosts', formatCount(hosts.length)),
    tile('Silent', formatCount(silent), silent > 0),
    tile('Samples', formatCount(sum(hosts, 'sampled'))),
    tile('Lost', formatCount(lost), lost > 0),
    tile('Stacks cut short', formatPercent((100 * cutShort) / (sum(stacks, 'count') || 1))),
    tile('Work pending', formatCount(sum(pending, 'count'))),
  );
}

/** @param {string} ending */
function endingBadge(ending) {
  const meaning = ENDING_MEANINGS[ending];
  const element = badge(ending, meaning ? 'warning' : (ending === 'complete' && 'good') || 'plain');
  element.title = meaning ?? '';
  return element;
}

/** @type {() => Column} A column of links to each host's flame graph. */
const hostColumn = () => ({
  key: 'host',
  title: 'Host',
  format: (host) =>
    button(host, () => navigate({ view: null, host, zoom: null }), { class: 'link' }),
});

/** @type {() => Column[]} */
const hostColumns = () => [
  hostColumn(),
  {
    key: 'state',
    title: 'State',
    format: (state) =>
      badge(state, (state === 'ok' && 'good') || (state === 'silent' && 'bad') || 'plain'),
  },
  { key: 'last_seen', title: 'Last seen', format: formatTime },
  numberColumn('sampled', 'Samples'),
  numberColumn('lost', 'Lost'),
  numberColumn('clock_skew', 'Clock skew', signed(formatDuration)),
  numberColumn('cpus', 'CPUs'),
  { key: 'arch', title: 'Arch' },
  { key: 'cpu_model', title: 'CPU', kind: 'minor' },
  { key: 'kernel', title: 'Kernel', kind: 'minor' },
  { key: 'agent_version', title: 'Agent', kind: 'minor' },
];

/** @type {(summary: Summary) => Column[]} */
const outlierColumns = (summary) => [
  hostColumn(),
  { key: 'verdict', title: 'Verdict', format: (verdict) => badge(verdict, 'bad') },
  { key: 'outlier_reason', title: 'Why' },
  ...(summary.is_clock ? [costColumn('', '', summary)] : []),
  numberColumn('cores_ratio', 'To median', (ratio) => `${ratio.toFixed(2)}×`),
  numberColumn('count', 'Samples'),
  {
    ...functionColumn('Most unusual function'),
    format: (name, row) => functionLink(name, { language: row.function_language }),
  },
  percentColumn('function_percent', 'Its share'),
  percentColumn('usual_percent', 'Usual share'),
];

/** @type {(items: string[]) => string} */
const firstOf = (items) =>
  items.length > 1 ? `${items[0]} and ${items.length - 1} more` : items.join('');

/** @type {() => Column[]} */
const runtimeColumns = () => [
  { key: 'runtime', title: 'Runtime' },
  { key: 'versions', title: 'Version', kind: 'text', format: firstOf },
  { key: 'hosts', title: 'Hosts', kind: 'text', format: firstOf },
  numberColumn('sampled', 'Samples'),
  percentColumn('read_percent', 'Frames read'),
  { key: 'problem', title: 'Problem', kind: 'name' },
];

/** @type {() => Column[]} */
const missingColumns = () => [
  percentColumn('self_percent', 'Self'),
  percentColumn('total_percent', 'Total'),
  { key: 'name', title: 'Binary' },
  { key: 'state', title: 'State', format: (state) => badge(state, 'warning') },
  { key: 'build_id', title: 'Build ID', kind: 'text' },
  { key: 'hosts', title: 'Hosts', kind: 'text', format: firstOf },
  { key: 'paths', title: 'Path', kind: 'text', format: firstOf },
  { key: 'last_error', title: 'Last error', kind: 'name' },
];
