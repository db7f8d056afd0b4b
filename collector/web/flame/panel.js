// Proxies commonly refuse a request line of 8 KiB.
const MAX_ZOOM_BYTES = 6000;
// The server is asked to search once the user has stopped typing for this long.
const SEARCH_DELAY_MS = 200;

/**
 * The panel with a flame graph and its controls. Its state is in the URL parameters `invert`,
 * `zoom`, `namesake`, `search` and `rank`. `zoom` is a path of names, and `namesake` says which
 * node is meant if several have that path. The server sends only the heaviest nodes. After a zoom
 * or a search in an incomplete tree, the panel shows what it has and requests the nodes it lacks.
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
    /** @type {{tree: FlameTree, summary: FlameSummary, key: string} | null} */
    this.whole = null;
    // The whole tree with the search's matches, and the tree beneath the zoomed frame.
    this.searched = new FlameDetail(source, () => this.draw());
    this.zoomed = new FlameDetail(source, () => this.draw());
    // An exported file's top-down graph has more of the stacks than its inverted one.
    this.topDown = new FlameDetail(source, () => this.draw());
    /** @type {FlameScene | null} What was last drawn of `whole`'s samples. */
    this.scene = null;
    /** @type {{cycle: MatchCycle, selected: NodeAddress, view: string} | null} */
    this.stepping = null;
    this.revealedSearch = '';

    this.graph = new FlameGraph(zoomTo, (step) => this.goToMatch(step));
    this.search = searchField('search', 'Search frames');
    this.search.addEventListener('keydown', (event) => {
      if (event.key === 'Enter') this.graph.scroller.focus();
    });
    this.found = h('span', { class: 'caption', role: 'status' });
    this.search.title = 'Text or a regular expression, as in Focus. Case matters.';
    this.position = h('span', { class: 'caption' });
    this.steps = h(
      'span',
      { class: 'steps' },
      this.position,
      button('‹', () => this.goToMatch(-1), { 'aria-label': 'Previous match' }),
      button('›', () => this.goToMatch(1), { 'aria-label': 'Next match' }),
    );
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
      this.reset,
      this.found,
      this.steps,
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
    const parameters = reportParameters(state, { invert, modules: '1', ...sides });
    this.parameters = parameters;
    this.panel.load('flame', parameters, ({ body, summary }) => {
      this.whole = { tree: new FlameTree(body), summary, key: this.queryKey() };
      this.dropDetails();
      this.draw();
    });
    this.draw();
  }

  /** Trees belong together only if this was the same when they were loaded. */
  queryKey() {
    return `${this.source.generation} ${this.parameters}`;
  }

  dropDetails() {
    for (const detail of [this.searched, this.zoomed, this.topDown]) detail.want(null);
    this.scene = null;
    this.stepping = null;
    this.steps.hidden = true;
    fill(this.found);
    this.graph.element.removeAttribute('aria-busy');
  }

  /**
   * Requests the trees that have what the server cut from the whole one.
   * @param {FlameTree} whole
   * @param {NodeAddress} address
   * @param {string} search
   */
  requestDetails(whole, address, search) {
    const isCut = whole.isCut(0);
    /** @type {(isNeeded: unknown, changes: Changes) => URLSearchParams | null} */
    const parameters = (isNeeded, changes) =>
      isCut && isNeeded ? withChanges(this.parameters, changes) : null;
    if (!this.source.isLive) {
      this.topDown.want(parameters(search && this.parameters.has('invert'), { invert: null }));
      return;
    }
    this.searched.want(parameters(search, { search }), SEARCH_DELAY_MS);
    const node = whole.nodeAt(address);
    const lacksDetail = address.zoom.length && (node === undefined || whole.isCut(node));
    this.zoomed.want(
      parameters(lacksDetail, { zoom: fitZoomPath(address.zoom), search }),
      search ? SEARCH_DELAY_MS : 0,
    );
  }

  draw() {
    if (this.whole?.key !== this.queryKey()) return this.dropDetails();
    const state = currentState();
    const address = { zoom: state.getAll('zoom'), namesake: state.get('namesake') };
    const problem = patternProblem(state.get('search') ?? '');
    const search = (!problem && state.get('search')) || '';
    this.requestDetails(this.whole.tree, address, search);

    const overview = this.searched.result?.tree ?? this.whole.tree;
    const tree =
      this.zoomed.result?.tree ??
      [overview, this.scene?.tree].find((each) => each?.nodeAt(address) !== undefined) ??
      overview;
    const zoomed = tree.nodeAt(address) ?? tree.find(address.zoom)[0];
    const scene = this.sceneOf(tree, zoomed ?? 0, search, this.whole.summary);
    this.scene = scene;
    this.graph.show(scene, String(this.parameters));
    this.showCurrentMatch(scene, `${search} ${this.searched.isPending}`);

    const isPending = [this.searched, this.zoomed, this.topDown].some((each) => each.isPending);
    if (isPending) this.graph.element.setAttribute('aria-busy', 'true');
    else this.graph.element.removeAttribute('aria-busy');
    fill(this.found, problem || (search && this.describeMatches(this.whole, search)));
    const { error } = this.zoomed;
    const isAbsent = zoomed === undefined && !isPending;
    fill(
      this.panel.caption,
      error && `Narrow frames are left out: ${error}`,
      !error && isAbsent && 'The zoomed frame is not among these stacks',
    );
    fill(
      this.legend,
      ...scene.scheme.legend.map(([color, text]) => h('li', {}, swatch(color), text)),
    );
  }

  /** @type {(tree: FlameTree, zoomed: number, search: string, summary: Summary) => FlameScene} */
  sceneOf(tree, zoomed, search, summary) {
    const scheme = this.isDiff
      ? changeScheme(tree, summary, currentState().get('rank'))
      : profileScheme(tree, summary, this.parameters.has('invert'));
    if (!search) return { tree, scheme, zoomed, matches: null };
    // Only the server knows of matches that it cut, but an earlier tree has an earlier search's.
    const isCurrent = [this.searched, this.zoomed].some(({ result }) => result?.tree === tree);
    const { match } = tree.data;
    const matches = isCurrent && match ? Uint8Array.from(match) : searchFlame(tree, search);
    return { tree, scheme, zoomed, matches };
  }

  /**
   * Returns the share of the samples whose stacks match, which is what Focus would keep.
   * @param {{tree: FlameTree, summary: FlameSummary}} whole
   * @param {string} search
   */
  describeMatches(whole, search) {
    if (this.searched.isPending || this.topDown.isPending) return 'Searching…';
    if (this.searched.error) return `The search failed: ${this.searched.error}`;
    const { tree, summary } = this.searched.result ?? this.topDown.result ?? whole;
    const matches = searchFlame(tree, search);
    const weight = summary.matched_weight ?? matchedWeight(tree, matches);
    const baseWeight =
      summary.base_matched_weight ?? matchedWeight(tree, matches, tree.data.base_weight);
    const isExact = Boolean(this.searched.result) || !tree.isCut(0);
    if (!matches[0] && !weight) return isExact ? 'No match' : 'No match among the heaviest frames';
    const share = (/** @type {number} */ part, all = 0) => formatPercent((100 * part) / (all || 1));
    const before = this.isDiff ? `${share(baseWeight, summary.base_weight)} → ` : '';
    const isElsewhere = this.topDown.result && !this.scene?.matches?.[0];
    const text = `${before}${share(weight, summary.weight)} matches`;
    return `${isExact ? '' : 'At least '}${text}${isElsewhere ? '; see Top down' : ''}`;
  }

  /**
   * Puts the cursor on the match that the user went to, or scrolls to the widest of a new search.
   * @param {FlameScene} scene
   * @param {string} searchKey
   */
  showCurrentMatch({ tree, matches }, searchKey) {
    if (this.stepping?.view !== searchedView()) this.stepping = null;
    const selected = this.stepping ? tree.nodeAt(this.stepping.selected) : undefined;
    if (selected !== undefined) this.graph.select(selected);
    else if (searchKey !== this.revealedSearch) this.graph.revealMatch();
    this.revealedSearch = searchKey;
    this.graph.element.classList.toggle('stepping', Boolean(this.stepping));
    this.steps.hidden = !matches?.[0];
    fill(this.position, this.stepping?.cycle.position);
  }

  /** Returns the matches beneath the zoomed frame, or else all of them. */
  createCycle() {
    const { scene, whole } = this;
    if (!scene?.matches || !whole) return null;
    const overview = this.searched.result?.tree ?? whole.tree;
    const search = currentState().get('search') ?? '';
    const { tree, scheme, matches, zoomed } = scene.matches[scene.zoomed]
      ? scene
      : this.sceneOf(overview, 0, search, whole.summary);
    return matches && new MatchCycle(tree, scheme.size, matches, zoomed);
  }

  /**
   * Goes to the next match, and zooms so that it can be seen.
   * @param {number} step 1 or -1.
   */
  goToMatch(step) {
    const cycle = this.stepping?.cycle ?? this.createCycle();
    if (!cycle?.length) return;
    const { node, zoom, isCut } = cycle.advance(step);
    zoomTo(cycle.tree, zoom, this.steps);
    // The zoom loads the matches that were cut, and the next step starts a cycle through them.
    const selected = cycle.tree.addressOf(node);
    this.stepping = isCut ? null : { cycle, selected, view: searchedView() };
    this.draw();
  }
}

/** Returns the parts of the state that end a cycle through the matches if the user changes them. */
function searchedView() {
  const state = currentState();
  return JSON.stringify(['zoom', 'namesake', 'search'].map((name) => state.getAll(name)));
}

/**
 * @param {FlameTree} tree
 * @param {number} node
 * @param {Element | null} control As for navigate().
 */
function zoomTo(tree, node, control = null) {
  const { zoom, namesake } = tree.addressOf(node);
  // A search's tree may have a light node without its heavier namesakes.
  const isAmbiguous = node > 0 && (tree.data.match || tree.find(zoom).length > 1);
  navigate({ zoom, namesake: isAmbiguous ? namesake : null }, control);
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
