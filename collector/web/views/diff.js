const DIFF_ROWS = '1000';
const MAX_SUGGESTIONS = '6';

/** Compares two sets of samples. Each side has the shared filters plus its own. */
class DiffView {
  /** @param {Source} source */
  constructor(source) {
    this.sides = [new DiffSide(source, 'base', 'Base'), new DiffSide(source, 'to', 'Compared to')];
    this.source = source;
    this.suggestions = h('div', { class: 'chips' });
    this.suggestionsKey = '';
    this.pendingQueries = 0;
    /** @type {Row[] | null} */
    this.choices = null;
    const swap = button('Swap sides', () => {
      const state = currentState();
      navigate({ base: state.get('to'), to: state.get('base') });
    });
    const halves = button('Earlier → later', () => this.compareHalves(), {
      title: 'Split the range where the cost changed, or else in the middle',
    });
    this.quick = new QuickRanges();
    this.chooser = new Panel(
      source,
      'sides',
      'Compare',
      this.suggestions,
      halves,
      swap,
      this.quick.element,
    );
    this.chooser.content.append(h('div', { class: 'sides' }, ...this.sides.map((s) => s.element)));
    this.chooser.showMessage('');

    this.flame = new FlamePanel(source, true);
    this.depth = new Segments(
      'Count',
      [
        ['self', 'Self'],
        ['total', 'Total'],
      ],
      (sort) => navigate({ sort }),
    );
    this.rank = new Segments(
      'Compare by',
      [
        ['', 'Each host'],
        ['cores', 'All hosts'],
        ['share', 'Share'],
      ],
      (rank) => navigate({ rank }),
    );
    this.fold = new FoldControl('fold-changes');
    this.changes = new Panel(
      source,
      'changes',
      'What changed',
      this.fold.element,
      this.depth.element,
      this.rank.element,
    );
    this.changes.firstNote = 0;
    this.flame.panel.firstNote = Infinity;
    this.results = h('div', { class: 'stack' }, this.changes.element, this.flame.element);
    this.prompt = h(
      'p',
      { class: 'message' },
      'Choose two sides: label values, hosts or services, or ranges dragged on their timelines.',
    );
    this.element = h('div', { class: 'stack' }, this.chooser.element, this.prompt, this.results);
  }

  /**
   * @param {URLSearchParams} state
   * @param {Row[]} choices
   */
  update(state, choices) {
    if (choices !== this.choices) for (const side of this.sides) side.setChoices(choices);
    this.choices = choices;
    this.suggestPairs(state);
    this.quick.update(state);
    for (const side of this.sides) side.update(state);

    const [base, to, sort, rank] = ['base', 'to', 'sort', 'rank'].map((name) => state.get(name));
    this.prompt.hidden = Boolean(base && to);
    this.results.hidden = !this.prompt.hidden;
    if (this.results.hidden) return;
    this.rank.show(rank?.replace(/^host$/, '') ?? '');
    this.fold.update(state);
    const callers = this.fold.isOn ? 'folded' : 'all';
    const parameters = reportParameters(state, { base, to, sort, rank, callers, limit: DIFF_ROWS });
    this.changes.load('diff', parameters, ({ body, summary }) => {
      // Without `sort`, the server compares the total of an event that measures waiting.
      const depth = sort ?? (summary.is_wait ? 'total' : 'self');
      this.depth.show(depth);
      this.fold.element.hidden = depth !== 'total';
      const isForEachHost = rank !== 'cores';
      this.changes.tabulate(
        changeColumns(summary, isForEachHost),
        body.map((/** @type {Row} */ row) => withShownCosts(row, isForEachHost)),
        'Neither side has samples.',
      );
      fill(this.changes.caption, describeHosts(summary));
    });
    this.flame.update(state);
  }

  /**
   * Suggests comparing the two newest values of each label that the selected samples have.
   * @param {URLSearchParams} state
   */
  async suggestPairs(state) {
    const parameters = reportParameters(state, { limit: MAX_SUGGESTIONS });
    const key = `${this.source.generation} ${parameters}`;
    if (key === this.suggestionsKey) return;
    this.suggestionsKey = key;
    const pairs = await this.queryRows('label-pairs', parameters);
    if (key !== this.suggestionsKey) return;
    fill(
      this.suggestions,
      ...pairs.map(({ label, base, to }) =>
        button(`${label}: ${base} → ${to}`, () =>
          navigate({
            base: filterText('label', `${label}=${base}`),
            to: filterText('label', `${label}=${to}`),
          }),
        ),
      ),
    );
  }

  /**
   * Returns a report's rows, or none if it fails. The sides' timelines show the server's errors.
   * @param {string} report
   * @param {URLSearchParams} parameters
   * @returns {Promise<Row[]>}
   */
  async queryRows(report, parameters) {
    this.pendingQueries++;
    this.chooser.element.setAttribute('aria-busy', 'true');
    const result = await this.source.query(report, parameters).catch(() => null);
    if (!--this.pendingQueries) this.chooser.element.removeAttribute('aria-busy');
    return result?.body ?? [];
  }

  /** Splits the timeline of the shared filters, which the sides do not show if they have their own. */
  async compareHalves() {
    const parameters = reportParameters(currentState(), { steps: TIMELINE_STEPS });
    const rows = await this.queryRows('timeline', parameters);
    if (!rows.length) return;
    const [first, last] = [rows[0], rows[rows.length - 1]];
    const { time } = rows.find((row) => row.change) ?? rows[Math.floor(rows.length / 2)];
    navigate({
      base: `--since ${first.time} --until ${time}`,
      to: `--since ${time} --until ${last.time + last.duration}`,
    });
  }
}

/**
 * Returns text such as "3 hosts → 1 host".
 * @param {Summary} summary
 */
function describeHosts({ base_hosts: base, to_hosts: to }) {
  return base && to && `${plural(base.count, 'host')} → ${plural(to.count, 'host')}`;
}

/**
 * Adds the members that the table shows. Its costs are weights a second, so that sides of different
 * lengths compare.
 * @param {Row} row
 * @param {boolean} isForEachHost
 * @returns {Row}
 */
function withShownCosts(row, isForEachHost) {
  const before = row.base_rate_per_host * (isForEachHost ? 1 : row.base_mean_hosts);
  const after = row.to_rate_per_host * (isForEachHost ? 1 : row.to_mean_hosts);
  return {
    ...row,
    before,
    after,
    change: isForEachHost ? row.change_rate_per_host : row.change_rate,
    ratio: after / before,
    verdict: isForEachHost ? row.verdict_per_host : row.verdict,
  };
}

/**
 * @param {Summary} summary
 * @param {boolean} isForEachHost
 * @returns {Column[]}
 */
function changeColumns(summary, isForEachHost) {
  /** @param {string} verdict */
  const format = (verdict) =>
    verdict === 'noise'
      ? h('span', { class: 'muted' }, verdict)
      : badge(verdict, verdict === 'grew' ? 'bad' : 'cool');
  const unit = (summary.is_clock ? rateUnit(summary) : 'events/s') + (isForEachHost ? '/host' : '');
  /** @param {number} rate */
  const formatRate = (rate) => formatCores(summary.is_clock ? rate / 1e9 : rate);
  return [
    functionColumn('Function'),
    numberColumn('ratio', 'Ratio', (ratio) =>
      ratio === Infinity ? 'new' : `${ratio.toFixed(2)}×`,
    ),
    { key: 'verdict', title: 'Cost', format },
    numberColumn('before', `Base ${unit}`, formatRate),
    numberColumn('after', `To ${unit}`, formatRate),
    numberColumn('change', 'Change', signed(formatRate)),
    numberColumn('base_percent', 'Base share', formatPercent),
    numberColumn('to_percent', 'To share', formatPercent),
    numberColumn(
      'change_percent',
      'Points',
      signed((points) => points.toFixed(1)),
    ),
    { key: 'share_verdict', title: 'Share', format },
    { key: 'module', title: 'Module', kind: 'minor' },
  ];
}
