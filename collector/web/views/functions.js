const TOP_ROWS = '5000';
const DETAIL_ROWS = '500';
const GROUPINGS = [
  'function',
  'module',
  'language',
  'activity',
  'host',
  'service',
  'comm',
  'state',
];

/**
 * @param {string} name
 * @param {Located} located
 */
function showFunction(name, located) {
  navigate({ view: 'functions', function: name, in: placeOf(located), by: null });
}

/** Shows the hottest functions, or hosts, services and so on, next to one function's details. */
class FunctionsView {
  /** @param {Source} source */
  constructor(source) {
    this.source = source;
    /** @type {ReportResult | null} */
    this.result = null;
    this.drawn = '';
    this.table = new Table((order) => navigate({ order }));
    this.find = searchField('find', 'Find');
    this.grouping = h('select', {
      name: 'by',
      'aria-label': 'Group by',
      onchange: () => navigate({ by: this.grouping.value, order: null, function: null, in: null }),
    });
    this.panel = new Panel(source, 'top', 'Hottest', this.find, source.isLive && this.grouping);
    this.panel.content.append(this.table.element);
    this.details = new FunctionDetails(source);
    this.element = h('div', { class: 'split' }, this.panel.element, this.details.element);
  }

  /**
   * @param {URLSearchParams} state
   * @param {Row[]} choices
   */
  update(state, choices) {
    const by = (this.source.isLive && state.get('by')) || 'function';
    const keys = new Set([...GROUPINGS, ...labelValues(choices).keys()]);
    setOptions(
      this.grouping,
      [...keys].map((key) => [key, `by ${key}`]),
      by,
    );
    this.find.value = state.get('find') ?? '';

    // The server needs the sort order too, because it decides which rows fit within the limit.
    const order = state.get('order') ?? defaultOrder(state.get('event'));
    const sort = by === 'function' && order.includes('total') ? 'total' : null;
    this.panel.load('top', reportParameters(state, { by, sort, limit: TOP_ROWS }), (result) => {
      this.result = result;
      this.drawn = '';
      this.draw();
    });
    this.draw();
    this.details.update(state);
  }

  draw() {
    if (!this.result?.body.length || this.panel.content.hidden) return;
    const state = currentState();
    const { body, summary } = this.result;
    const hasSelf = 'self_percent' in body[0];
    const key = hasSelf && 'function' in body[0] ? 'function' : groupKey(body[0]);
    const isByFunction = hasSelf && key === 'function';
    const order = state.get('order') ?? (hasSelf ? defaultOrder(summary.event) : '-percent');
    const pattern = state.get('find') ?? '';

    // Selecting a row must not rebuild the table, because that would lose the keyboard focus.
    if (this.drawn !== `${order} ${pattern}`) {
      this.drawn = `${order} ${pattern}`;
      const isMatch = nameMatcher(pattern);
      const rows = body.filter(
        (/** @type {Row} */ row) =>
          isMatch(`${row[key]}`) || (isByFunction && row.file && isMatch(row.file)),
      );
      this.table.show(
        hasSelf ? frameColumns(key, summary) : groupColumns(key, summary),
        rows,
        order,
      );
      const all = body.length + (summary.omitted_rows ?? 0);
      fill(
        this.panel.caption,
        (rows.length < all ? `${formatCount(rows.length)} of ` : '') +
          plural(all, isByFunction ? 'function' : 'row'),
      );
    }
    this.table.select(
      (row) => row.function === state.get('function') && isInPlace(row, state.get('in')),
    );
  }
}

/**
 * Returns the name of the column that holds a row's group. Only errors can follow it.
 * @param {Row} row
 */
function groupKey(row) {
  return (
    Object.keys(row)
      .filter((key) => !/^(self_|total_)?(percent|weight)_error$/.test(key))
      .pop() ?? ''
  );
}

/**
 * Returns the default sort order. Every off-CPU stack ends in the scheduler, so self time is
 * useless for that event.
 * @param {string | null} event
 */
function defaultOrder(event) {
  return event === 'offcpu' ? '-total_percent' : '-self_percent';
}

/** @type {(key: string, summary: Summary) => Column[]} The key is `function` or `module`. */
const frameColumns = (key, summary) => [
  percentColumn('self_percent', 'Self'),
  costColumn('self_', 'Self', summary),
  percentColumn('total_percent', 'Total'),
  costColumn('total_', 'Total', summary),
  ...(key === 'function' ? [functionColumn('Function')] : []),
  { key: 'module', title: 'Module', kind: key === 'function' ? 'minor' : 'name' },
];

/** @type {(key: string, summary: Summary) => Column[]} */
const groupColumns = (key, summary) => [
  percentColumn('percent', 'Share'),
  costColumn('', '', summary),
  numberColumn('count', 'Samples'),
  { key, title: key, kind: 'name' },
];

/**
 * Returns a map from each label's key to its values.
 * @param {Row[]} choices
 */
function labelValues(choices) {
  /** @type {Map<string, string[]>} */
  const labels = new Map();
  for (const { value } of choices.filter((row) => row.kind === 'label')) {
    const [key] = value.split('=', 1);
    if (!labels.has(key)) labels.set(key, []);
    labels.get(key)?.push(value.slice(key.length + 1));
  }
  return labels;
}
