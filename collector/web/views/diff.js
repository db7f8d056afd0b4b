const DIFF_ROWS = '1000';
const MAX_SUGGESTIONS = 6;

/** Compares two sets of samples. Each side has the shared filters plus its own. */
class DiffView {
  /** @param {Source} source */
  constructor(source) {
    this.sides = [new DiffSide('base', 'Base'), new DiffSide('to', 'Compared to')];
    this.suggestions = h('div', { class: 'chips' });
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

    this.flame = new FlamePanel(source, true);
    this.depth = new Segments(
      'Count',
      [
        ['', 'Self'],
        ['total', 'Total'],
      ],
      (sort) => navigate({ sort }),
    );
    this.rank = new Segments(
      'Compare by',
      [
        ['', 'Cost'],
        ['share', 'Share'],
      ],
      (rank) => navigate({ rank }),
    );
    this.changes = new Panel(
      source,
      'changes',
      'What changed',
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
    if (choices !== this.choices) this.setChoices(choices);
    this.quick.update(state);
    for (const side of this.sides) side.update(state);
    this.chooser.load('timeline', reportParameters(state, { steps: TIMELINE_STEPS }), (result) => {
      for (const side of this.sides) side.timeline.show(result);
    });

    const [base, to, sort, rank] = ['base', 'to', 'sort', 'rank'].map((name) => state.get(name));
    this.prompt.hidden = Boolean(base && to);
    this.results.hidden = !this.prompt.hidden;
    if (this.results.hidden) return;
    this.depth.show(sort ?? '');
    this.rank.show(rank ?? '');
    const parameters = reportParameters(state, { base, to, sort, rank, limit: DIFF_ROWS });
    this.changes.load('diff', parameters, ({ body, summary }) =>
      this.changes.tabulate(
        changeColumns(summary),
        body.map(withWeightChange),
        'Neither side has samples.',
      ),
    );
    this.flame.update(state);
  }

  /**
   * Fills the lists, and suggests comparing the last two values of each label in numeric order. For
   * a version label, those are the two latest versions.
   * @param {Row[]} choices
   */
  setChoices(choices) {
    this.choices = choices;
    for (const side of this.sides) side.setChoices(choices);
    const { compare } = new Intl.Collator('en', { numeric: true });
    const labels = [...labelValues(choices)].filter(([, values]) => values.length > 1);
    fill(
      this.suggestions,
      ...labels.slice(0, MAX_SUGGESTIONS).map(([key, values]) => {
        const [base, to] = values.sort(compare).slice(-2);
        return button(`${key}: ${base} → ${to}`, () =>
          navigate({
            base: filterText('label', `${key}=${base}`),
            to: filterText('label', `${key}=${to}`),
          }),
        );
      }),
    );
  }

  compareHalves() {
    const { rows } = this.sides[0].timeline;
    if (!rows.length) return;
    const [start, end] = this.sides[0].timeline.span();
    const { time } = rows.find((row) => row.change) ?? rows[Math.floor(rows.length / 2)];
    navigate({ base: `--since ${start} --until ${time}`, to: `--since ${time} --until ${end}` });
  }
}

/** @type {(row: Row) => Row} */
const withWeightChange = (row) => ({ ...row, change_weight: row.to_weight - row.base_weight });

/**
 * @param {Summary} summary
 * @returns {Column[]}
 */
function changeColumns(summary) {
  /** @param {string} verdict */
  const format = (verdict) =>
    verdict === 'noise'
      ? h('span', { class: 'muted' }, verdict)
      : badge(verdict, verdict === 'grew' ? 'bad' : 'cool');
  return [
    functionColumn('Function'),
    { key: 'module', title: 'Module', kind: 'minor' },
    costColumn('base_', 'Base', summary),
    costColumn('to_', 'To', summary),
    {
      ...costColumn('change_', '', summary),
      title: 'Change',
      format: signed(summary.is_clock ? formatCores : formatCount),
    },
    { key: 'verdict', title: 'Cost', format },
    numberColumn('base_percent', 'Base share', formatPercent),
    numberColumn('to_percent', 'To share', formatPercent),
    numberColumn(
      'change_percent',
      'Points',
      signed((points) => points.toFixed(1)),
    ),
    { key: 'share_verdict', title: 'Share', format },
  ];
}
