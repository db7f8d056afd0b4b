/** Shows one function's cost over time, its callers and callees, and its hot lines. */
class FunctionDetails {
  /** @param {Source} source */
  constructor(source) {
    this.name = h('h2', { tabindex: -1 });
    this.timeline = new Timeline('Timeline of the function', navigate);
    this.history = new Panel(source, 'history', 'Over time');
    this.history.content.append(this.timeline.element);
    this.callers = new Panel(source, 'callers', 'Callers');
    this.callees = new Panel(source, 'callees', 'Callees');
    this.lines = new Panel(source, 'lines', 'Hot lines');
    this.isLive = source.isLive;

    const inFlame = button('In flame graph', () =>
      navigate({
        view: null,
        zoom: null,
        search: exactPattern(currentState().get('function') ?? ''),
      }),
    );
    const close = button('✕', () => navigate({ function: null }), {
      class: 'quiet',
      'aria-label': 'Close the details',
    });
    this.element = h(
      'aside',
      { class: 'details', 'aria-label': 'Details of the function' },
      h('header', {}, this.name, inFlame, close),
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
    if (!name) return;
    fill(this.name, name);
    // The focused row is about to be replaced, so move the focus to the heading.
    if (this.element.querySelector('td :focus')) this.name.focus();

    const parameters = reportParameters(state, { function: name, limit: DETAIL_ROWS });
    this.loadNeighbours(this.callers, 'callers', parameters);
    this.loadNeighbours(this.callees, 'callees', parameters);
    this.lines.load('lines', parameters, ({ body }) => {
      const rows = body.some((/** @type {Row} */ row) => row.file) ? body : [];
      this.lines.tabulate(
        [
          percentColumn('self_percent', 'Self'),
          percentColumn('total_percent', 'Total'),
          numberColumn('line', 'Line', String),
          { key: 'file', title: 'File', kind: 'name', format: (path) => path.split('/').pop() },
        ],
        rows,
        'No source lines are known. They come from the binary’s debuginfo.',
      );
    });
    if (!this.isLive) return;
    const steps = withChanges(parameters, { steps: TIMELINE_STEPS, limit: null });
    this.history.load('timeline', steps, (result) => this.timeline.show(result));
  }

  /**
   * @param {Panel} panel
   * @param {'callers' | 'callees'} report
   * @param {URLSearchParams} parameters
   */
  loadNeighbours(panel, report, parameters) {
    panel.load(report, parameters, ({ body, summary }) =>
      panel.tabulate(
        [percentColumn('share', 'Share'), costColumn('', '', summary), functionColumn('Function')],
        body,
        'The function is not among these stacks.',
      ),
    );
  }
}

/** @param {string} name */
function exactPattern(name) {
  return `^${name.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&')}$`;
}
