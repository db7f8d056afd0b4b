const TOP_ROWS = '5000';
const DETAIL_ROWS = '500';

/**
 * Opens a function's details. The grouping stays if it has a column of functions.
 * @param {string} name
 * @param {Located} located
 */
function showFunction(name, located) {
  const keys = (currentState().get('by') ?? 'function').split(',');
  navigate({
    ...(keys.includes('function') ? {} : groupingChanges(['function'])),
    view: 'functions',
    function: name,
    in: placeOf(located),
  });
}

/**
 * Returns the changes that choose these keys, and drop what was meant for the old rows.
 * @param {string[]} keys
 * @returns {Changes}
 */
function groupingChanges(keys) {
  const by = keys.join(',');
  return { by: by === 'function' ? null : by, order: null, find: null, rows: null };
}

/** Shows the hottest functions, or hosts, services and so on, next to one function's details. */
class FunctionsView {
  /** @param {Source} source */
  constructor(source) {
    this.source = source;
    /** @type {Ranking | null} */
    this.ranking = null;
    this.drawn = '';
    this.table = new Table((order) => navigate({ order }));
    this.find = searchField('find', 'Find');
    this.grouping = new GroupingControl((keys, control) =>
      navigate({ ...groupingChanges(keys), function: null, in: null }, control),
    );
    this.fold = new FoldControl('fold');
    this.panel = new Panel(
      source,
      'top',
      'Hottest',
      this.fold.element,
      this.find,
      source.isLive && this.grouping.element,
    );
    this.noMatch = h('p', { class: 'no-match', hidden: true, role: 'status' });
    this.panel.content.append(this.table.element, this.noMatch);
    this.details = new FunctionDetails(source);
    this.element = h('div', { class: 'split' }, this.panel.element, this.details.element);
  }

  /**
   * @param {URLSearchParams} state
   * @param {Row[]} choices
   */
  update(state, choices) {
    const by = (this.source.isLive && state.get('by')) || 'function';
    this.grouping.update(by, choices);
    this.find.value = state.get('find') ?? '';
    this.fold.update(state);

    // The server needs the sort order too, because it decides which rows fit within the limit.
    const parameters = reportParameters(state, {
      by,
      sort: /^-?(self|total)_/.exec(state.get('order') ?? '')?.[1] ?? null,
      callers: 'marked',
      limit: state.get('rows') === 'all' ? null : TOP_ROWS,
    });
    this.panel.load('top', parameters, (result) => {
      this.ranking = rankingOf(result);
      this.drawn = '';
      this.draw();
    });
    this.draw();
    this.details.update(state);
  }

  draw() {
    if (!this.ranking || this.panel.content.hidden) return;
    const state = currentState();
    const { columns, defaultOrder, isByFunction } = this.ranking;
    const wanted = state.get('order') ?? '';
    const order = columns.some(({ key }) => key === wanted.replace(/^-/, ''))
      ? wanted
      : defaultOrder;
    const pattern = state.get('find') ?? '';
    // Find looks at every row, so that no match is hidden.
    const canFold = isByFunction && order.startsWith('-total_') && !pattern;
    const folds = canFold && this.fold.isOn;
    this.fold.element.hidden = !canFold;

    // Selecting a row must not rebuild the table, because that would lose the keyboard focus.
    if (this.drawn !== `${order} ${folds} ${pattern}`) {
      this.drawn = `${order} ${folds} ${pattern}`;
      const problem = patternProblem(pattern);
      const isMatch = problem ? () => false : patternMatcher(pattern);
      const rows = this.ranking.rows.filter((row) =>
        pattern ? row.texts.some(isMatch) : !(folds && row.passes_on),
      );
      this.table.show(columns, rows, order);
      this.noMatch.hidden = rows.length > 0;
      fill(this.noMatch, problem || `No row matches “${pattern}”.`);
      this.describe(this.ranking, rows.length, folds);
    }
    this.table.select(
      (row) =>
        isByFunction && row.function === state.get('function') && isInPlace(row, state.get('in')),
    );
  }

  /**
   * Says how many rows there are, and why some are not shown.
   * @param {Ranking} ranking
   * @param {number} shown
   * @param {boolean} folds
   */
  describe({ rows, omitted, noun }, shown, folds) {
    const all = rows.length + omitted;
    const folded = folds ? rows.length - shown : 0;
    const loadAll = button('load all', () => navigate({ rows: 'all' }), { class: 'link' });
    fill(
      this.panel.caption,
      (shown < all ? `${formatCount(shown)} of ` : '') + plural(all, noun),
      folded > 0 && ` · ${plural(folded, 'caller')} folded`,
      omitted > 0 && ` · only the heaviest ${formatCount(rows.length)} are here`,
      ...(omitted && this.source.isLive ? [': ', loadAll] : []),
    );
  }
}

/** @typedef {ReturnType<typeof rankingOf>} Ranking */

/**
 * Makes the rows and columns of a table from the response of `top`. A label can have any name, so
 * the values of the keys move to members of their own, apart from the function and the module. Each
 * row also gets the `texts` that Find looks at.
 * @param {ReportResult} result
 */
function rankingOf({ summary, body }) {
  const keys = summary.keys ?? ['function'];
  /** @type {(key: string) => boolean} */
  const isOfFrame = (key) => key === 'function' || key === 'module';
  const hasFrames = keys.some(isOfFrame);
  const isByFunction = keys.includes('function');

  /** @type {Row[]} */
  const rows = body.map((/** @type {Row} */ sent) => {
    const row = { ...sent };
    keys.forEach((key, index) => {
      if (isOfFrame(key)) return;
      delete row[key];
      row[`key${index + 1}`] = sent[key];
    });
    if (keys.includes('language')) row.language = row.function_language;
    row.texts = [...keys.map((key) => sent[key]), row.file].filter(Boolean);
    return row;
  });

  if (isByFunction) markNamesakes(rows);

  /** @type {Column[]} */
  const keyColumns = keys.map((key, index) =>
    key === 'function'
      ? functionColumn('Function')
      : {
          key: key === 'module' ? key : `key${index + 1}`,
          title: key === 'module' ? 'Module' : key,
          kind: isByFunction || index < keys.length - 1 ? 'key' : 'name',
          isSubject: true,
        },
  );
  if (isByFunction && !keys.includes('module')) keyColumns.push(MODULE_COLUMN);
  const costColumns = hasFrames
    ? [
        percentColumn('self_percent', 'Self'),
        costColumn('self_', 'Self', summary),
        percentColumn('total_percent', 'Total'),
        costColumn('total_', 'Total', summary),
      ]
    : [
        percentColumn('percent', 'Share'),
        costColumn('', '', summary),
        numberColumn('count', 'Samples'),
      ];
  // Every off-CPU stack ends in the scheduler, so self time is useless for that event.
  const frameOrder = summary.is_wait ? '-total_percent' : '-self_percent';
  return {
    rows,
    columns: [...costColumns, ...keyColumns],
    defaultOrder: hasFrames ? frameOrder : '-percent',
    isByFunction,
    noun: keys.length === 1 && hasFrames ? keys[0] : 'row',
    omitted: summary.omitted_rows ?? 0,
  };
}

/**
 * Sets `has_namesake` in the rows of native functions that only their modules tell apart.
 * @param {Row[]} rows
 */
function markNamesakes(rows) {
  const native = rows.filter((row) => row.module && !row.language);
  const lastModules = new Map(native.map((row) => [row.function, row.module]));
  const names = new Set(
    native.filter((row) => row.module !== lastModules.get(row.function)).map((row) => row.function),
  );
  for (const row of native) row.has_namesake = names.has(row.function);
}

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
