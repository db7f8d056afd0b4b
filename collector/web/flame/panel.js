// Proxies commonly refuse a request line of 8 KiB.
const MAX_ZOOM_BYTES = 6000;

/**
 * A flame graph with its controls, as the URL's `invert`, `zoom`, `namesake`, `search` and
 * `rank` have it. The server sends only the heaviest nodes, so zooming into a part that was cut
 * shows what is at hand and then asks for more.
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
    /** @type {{zoom: string, tree?: FlameTree} | null} The tree asked for with a zoom. */
    this.closer = null;
    this.closerRequest = new AbortController();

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
      this.closer = null;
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
      ? changeScheme(tree, summary, state.get('rank') === 'share')
      : profileScheme(tree, summary);

    this.graph.show({ tree, scheme, zoomed: zoomed ?? 0, matches });
    if (pattern !== this.revealedPattern) this.graph.revealMatch();
    this.revealedPattern = pattern;
    fill(this.found, matches && describeMatches(tree, matches, summary));
    fill(this.panel.caption, zoomed === undefined && 'The zoomed frame is not among these stacks');
    fill(
      this.legend,
      ...scheme.legend.map(([color, text]) => {
        const swatch = h('i', { class: color });
        swatch.style.setProperty('--swatch', `var(--${color})`);
        return h('li', {}, swatch, text);
      }),
    );
  }

  /**
   * The best tree at hand for a zoom. Sends for a better one if there is one.
   * @param {string[]} path
   * @param {FlameTree} whole
   */
  treeFor(path, whole) {
    const zoom = JSON.stringify(path);
    if (this.closer?.zoom === zoom) return this.closer.tree ?? whole;
    const previous = this.closer?.tree;
    this.closerRequest.abort();
    this.closer = null;
    const nodes = whole.find(path);
    const isCut = nodes.length ? nodes.some((node) => whole.isCut(node)) : whole.isCut(0);
    if (!path.length || !isCut || !this.source.isLive) return whole;

    const tree = !nodes.length && previous ? previous : whole;
    this.closer = { zoom, tree };
    this.loadCloser(this.closer, withChanges(this.parameters, { zoom: askablePart(path) }));
    return tree;
  }

  /**
   * @param {{tree?: FlameTree}} closer
   * @param {URLSearchParams} parameters
   */
  async loadCloser(closer, parameters) {
    this.closerRequest = new AbortController();
    const { signal } = this.closerRequest;
    this.graph.element.setAttribute('aria-busy', 'true');
    try {
      const { body, summary } = await this.source.ask('flame', parameters, signal);
      if (!summary.why_empty) closer.tree = new FlameTree(body);
      if (closer === this.closer) this.draw();
    } catch (error) {
      const { message } = /** @type {Error} */ (error);
      if (!signal.aborted) fill(this.panel.caption, `Narrow frames are left out: ${message}`);
    }
    if (signal === this.closerRequest.signal) this.graph.element.removeAttribute('aria-busy');
  }
}

/**
 * @param {FlameTree} tree
 * @param {number} node
 */
function zoomTo(tree, node) {
  const zoom = tree.lineage(node).map((each) => tree.frame(each).name);
  const namesake = tree.find(zoom).indexOf(node);
  navigate({ zoom, namesake: namesake ? String(namesake) : null });
}

/**
 * As much of a path as fits a request. Deep C++ stacks do not, and a caller is the next best.
 * @param {string[]} path
 */
function askablePart(path) {
  let bytes = 0;
  return path.filter((zoom) => {
    bytes += `&${new URLSearchParams({ zoom })}`.length;
    return bytes <= MAX_ZOOM_BYTES;
  });
}
