const MAX_PLACES = 6;
/** @type {Column} */
const MODULE_COLUMN = { key: 'module', title: 'Module', kind: 'minor' };

/** Shows one function's cost over time, its callers and callees, and its hot lines. */
class FunctionDetails {
  /** @param {Source} source */
  constructor(source) {
    this.name = h('h2', { tabindex: -1 });
    this.place = h('p', { class: 'place' });
    this.timeline = new Timeline('Timeline of the function', navigate);
    this.history = new Panel(source, 'history', 'Over time');
    this.history.content.append(this.timeline.element);
    this.callers = new Panel(source, 'callers', 'Callers');
    this.callees = new Panel(source, 'callees', 'Callees');
    this.lines = new Panel(source, 'lines', 'Hot lines');
    this.annotation = new Annotation(source);
    this.isLive = source.isLive;
    this.placeKey = '';

    const inFlame = button('In flame graph', () =>
      navigate({
        view: null,
        zoom: null,
        search: exactPattern(currentState().get('function') ?? ''),
      }),
    );
    const close = button('✕', () => navigate({ function: null, in: null, annotate: null }), {
      class: 'quiet',
      'aria-label': 'Close the details',
    });
    this.element = h(
      'aside',
      { class: 'details', 'aria-label': 'Details of the function' },
      h('header', {}, this.name, this.annotation.toggle, inFlame, close),
      this.place,
      this.annotation.element,
      this.isLive && this.history.element,
      this.callers.element,
      this.callees.element,
      this.lines.element,
    );
  }

  /** @param {URLSearchParams} state */
  update(state) {
    const name = state.get('function');
    this.element.hidden = !name;
    this.annotation.update(state);
    if (!name) return;
    fill(this.name, name);
    // The focused row is about to be replaced, so move the focus to the heading.
    if (this.element.querySelector('td :focus')) this.name.focus();

    const parameters = reportParameters(state, {
      function: name,
      in: state.get('in'),
      limit: DETAIL_ROWS,
    });
    if (this.placeKey !== String(parameters)) fill(this.place);
    this.placeKey = String(parameters);
    this.loadNeighbours(this.callers, 'callers', parameters);
    this.loadNeighbours(this.callees, 'callees', parameters);
    this.lines.load('lines', parameters, ({ body }) => {
      const rows = body.some((/** @type {Row} */ row) => row.file) ? body : [];
      const isNative = body.some((/** @type {Row} */ row) => !row.language);
      const hasModules = new Set(body.map((/** @type {Row} */ row) => row.module)).size > 1;
      this.showPlace(name, body);
      this.lines.tabulate(
        [
          percentColumn('self_percent', 'Self'),
          percentColumn('total_percent', 'Total'),
          numberColumn('line', 'Line', String),
          { key: 'file', title: 'File', kind: hasModules ? 'key' : 'name', format: shortPath },
          ...(hasModules ? [MODULE_COLUMN] : []),
        ],
        rows,
        isNative
          ? 'No source lines are known. They come from the binary’s debuginfo.'
          : 'The runtime gave no lines, as for a function that is written in C.',
      );
    });
    if (!this.isLive) return;
    const steps = withChanges(parameters, { steps: TIMELINE_STEPS, limit: null });
    this.history.load('timeline', steps, (result) => this.timeline.show(result));
  }

  /**
   * Shows a function's module, or the language and file of a runtime's. If the details add up
   * several functions of this name, each place is a link to one of them.
   * @param {string} name
   * @param {Row[]} lines
   */
  showPlace(name, lines) {
    const heaviestFirst = sortedRows(lines, '-total_weight');
    const places = [...new Map(heaviestFirst.map((row) => [placeOf(row), row])).values()];
    const items = places.slice(0, MAX_PLACES).map((row) => {
      const text = row.language
        ? [LANGUAGE_TITLES[row.language], row.file].filter(Boolean).join(' · ')
        : (row.module ?? currentState().get('in') ?? 'native');
      const link = button(text, () => showFunction(name, row), { class: 'link' });
      return h('span', {}, swatch(row.language ?? 'user'), places.length > 1 ? link : text);
    });
    const heading = places.length > 1 && `${places.length} functions of this name are added up:`;
    const more = places.length > MAX_PLACES && `and ${places.length - MAX_PLACES} more`;
    const isKnown = lines.some((row) => row.language || row.module) || currentState().has('in');
    fill(this.place, ...(isKnown ? [heading, ...items, more] : []));
  }

  /**
   * @param {Panel} panel
   * @param {'callers' | 'callees'} report
   * @param {URLSearchParams} parameters
   */
  loadNeighbours(panel, report, parameters) {
    panel.load(report, parameters, ({ body, summary }) => {
      markNamesakes(body);
      panel.tabulate(
        [percentColumn('share', 'Share'), costColumn('', '', summary), functionColumn('Function')],
        body,
        'The function is not among these stacks.',
      );
    });
  }
}

/** @param {string} name */
function exactPattern(name) {
  return `^${name.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&')}$`;
}
