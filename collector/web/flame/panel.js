// Proxies commonly refuse a request line of 8 KiB.
const MAX_ZOOM_BYTES = 6000;

/**
 * The panel with a flame graph and its controls. Its state is in the URL parameters `invert`,
 * `zoom`, `namesake`, `search` and `rank`. `zoom` is a path of names, and `namesake` says which
 * node is meant if several have that path. The server sends only the heaviest nodes, so after a
 * zoom into an incomplete subtree the panel shows what it has and requests a more detailed tree.
 */
class FlamePanel {
  /**
   * @param {Source} source
   * @param {boolean} isDiff
   */
  constructor(source, isDiff) {
    this.source = source;
    this.isDiff = isDiff;
    this.parameters = new URLSearchParams();
    /** @type {{tree: FlameTree, summary: Summary, parameters: string} | null} */
    this.whole = null;
    /** @type {{zoom: string, tree?: FlameTree} | null} The detailed tree for a zoom. */
    this.detail = null;
    this.detailRequest = new AbortController();

    /** @type {string | null} */
    this.revealedPattern = null;

    this.graph = new FlameGraph(zoomTo);
    this.search = searchField('search', 'Search frames');
    this.search.addEventListener('keydown', (event) => {
      if (event.key === 'Enter') this.graph.scroller.focus();
    });
    this.found = h('span', { class: 'caption', role: 'status' });
    this.reset = button('Reset zoom', () => {
      navigate({ zoom: null, namesake: null });
      this.graph.scroller.focus();
    });
    this.direction = new Segments(
      'Direction',
      [
        ['', 'Top down'],
        ['1', 'Inverted'],
      ],
      (invert) => navigate({ invert, zoom: null, namesake: null }),
    );
    this.legend = h('ul', { class: 'legend' });
    this.panel = new Panel(
      source,
      isDiff ? 'diff-flame' : 'flame',
      isDiff ? 'Differential flame graph' : 'Flame graph',
      this.found,
      this.reset,
      this.search,
      this.direction.element,
    );
    this.element = this.panel.element;
    this.panel.content.append(
      this.graph.element,
      h(
        'footer',
        {},
        this.legend,
        h(
          'span',
          { class: 'keys' },
          'Click or Enter zooms · arrows move · Esc resets · ',
          '/ searches · N next match · F opens the function',
        ),
      ),
    );
  }

  /** @param {URLSearchParams} state */
  update(state) {
    const invert = state.get('invert') && '1';
    this.direction.show(invert ?? '');
    this.search.value = state.get('search') ?? '';
    this.reset.hidden = !state.has('zoom');
    const sides = this.isDiff && { base: state.get('base'), to: state.get('to') };
    const parameters = reportParameters(state, { invert, ...sides });
    this.parameters = parameters;
    this.panel.load('flame', parameters, ({ body, summary }) => {
      this.whole = { tree: new FlameTree(body), summary, parameters: String(parameters) };
      this.detail = null;
      this.draw();
    });
    this.draw();
  }

  draw() {
    if (this.whole?.parameters !== String(this.parameters)) return;
    const state = currentState();
    const { summary } = this.whole;
    const path = state.getAll('zoom');
    const tree = this.treeFor(path, this.whole.tree);
    const namesakes = tree.find(path);
    const zoomed = namesakes[Number(state.get('namesake'))] ?? namesakes[0];
    const pattern = state.get('search');
    const matches = pattern ? searchFlame(tree, pattern) : null;
    const scheme = this.isDiff
      ? changeScheme(tree, summary, state.get('rank'))
      : profileScheme(tree, summary);

    this.graph.show({ tree, scheme, zoomed: zoomed ?? 0, matches });
    if (pattern !== this.revealedPattern) this.graph.revealMatch();
    this.revealedPattern = pattern;
    fill(this.found, matches && describeMatches(tree, matches, summary));
    fill(this.panel.caption, zoomed === undefined && 'The zoomed frame is not among these stacks');
    fill(this.legend, ...scheme.legend.map(([color, text]) => h('li', {}, swatch(color), text)));
  }

  /**
   * Returns the best loaded tree for a zoom. If the server has more detail, this also requests it.
   * @param {string[]} path
   * @param {FlameTree} whole
   */
  treeFor(path, whole) {
    const zoom = JSON.stringify(path);
    if (this.detail?.zoom === zoom) return this.detail.tree ?? whole;
    const previous = this.detail?.tree;
    this.detailRequest.abort();
    this.detail = null;
    const nodes = whole.find(path);
    const isCut = nodes.length ? nodes.some((node) => whole.isCut(node)) : whole.isCut(0);
    if (!path.length || !isCut || !this.source.isLive) return whole;

    const tree = !nodes.length && previous ? previous : whole;
    this.detail = { zoom, tree };
    this.loadDetail(this.detail, withChanges(this.parameters, { zoom: fitZoomPath(path) }));
    return tree;
  }

  /**
   * @param {{tree?: FlameTree}} detail
   * @param {URLSearchParams} parameters
   */
  async loadDetail(detail, parameters) {
    this.detailRequest = new AbortController();
    const { signal } = this.detailRequest;
    this.graph.element.setAttribute('aria-busy', 'true');
    try {
      const { body, summary } = await this.source.query('flame', parameters, signal);
      if (!summary.why_empty) detail.tree = new FlameTree(body);
      if (detail === this.detail) this.draw();
    } catch (error) {
      const { message } = /** @type {Error} */ (error);
      if (!signal.aborted) fill(this.panel.caption, `Narrow frames are left out: ${message}`);
    }
    if (signal === this.detailRequest.signal) this.graph.element.removeAttribute('aria-busy');
  }
}

/**
 * @param {FlameTree} tree
 * @param {number} node
 */
function zoomTo(tree, node) {
  const zoom = tree.pathTo(node).map((each) => tree.frame(each).name);
  const namesake = tree.find(zoom).indexOf(node);
  navigate({ zoom, namesake: namesake ? String(namesake) : null });
}

/**
 * Returns the longest prefix of a zoom path that fits in a request. A deep C++ stack may not fit,
 * and the server then zooms to one of its callers.
 * @param {string[]} path
 */
function fitZoomPath(path) {
  let bytes = 0;
  return path.filter((zoom) => {
    bytes += `&${new URLSearchParams({ zoom })}`.length;
    return bytes <= MAX_ZOOM_BYTES;
  });
}
