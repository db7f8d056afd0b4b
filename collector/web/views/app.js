/**
 * @typedef {{element: HTMLElement, update(state: URLSearchParams, choices: Row[]): void}} View
 * @typedef {{name: string, title: string, create(source: Source): View, hasFilters?: boolean,
 *   hasTimeline?: boolean, worksOffline?: boolean}} Tab
 */

/** @type {Tab[]} */
const TABS = [
  {
    name: '',
    title: 'Flame graph',
    create: (source) => new FlamePanel(source, false),
    hasFilters: true,
    hasTimeline: true,
    worksOffline: true,
  },
  {
    name: 'functions',
    title: 'Functions',
    create: (source) => new FunctionsView(source),
    hasFilters: true,
    hasTimeline: true,
    worksOffline: true,
  },
  { name: 'diff', title: 'Compare', create: (source) => new DiffView(source), hasFilters: true },
  { name: 'fleet', title: 'Fleet', create: (source) => new FleetView(source), hasFilters: true },
  { name: 'sql', title: 'SQL', create: (source) => new SqlView(source) },
];

/** The page's header, tabs and filters. It shows the view that the URL selects. */
class App {
  /** @param {Source} source */
  constructor(source) {
    this.source = source;
    this.tabs = TABS.filter((tab) => source.isLive || tab.worksOffline).map((tab) => ({
      ...tab,
      view: tab.create(source),
      link: h('a', {}, tab.title),
    }));
    this.filters = new FilterBar(source);
    this.choicesKey = '';
    this.range = new TimeRange(source);
    this.status = new SnapshotStatus();
    this.main = h(
      'main',
      { tabindex: -1 },
      this.status.notice,
      this.filters.element,
      this.range.element,
      ...this.tabs.map((tab) => tab.view.element),
    );
    this.header = h(
      'header',
      { class: 'top' },
      h('h1', {}, 'farstack'),
      h('nav', { 'aria-label': 'Views' }, ...this.tabs.map((tab) => tab.link)),
      this.status.time,
      h(
        'div',
        { class: 'tools' },
        source.isLive && button('Refresh', () => source.snapshots?.renew(), { class: 'quiet' }),
        source instanceof Server && boostButton(source),
        source instanceof Server && exportMenu(source),
        source instanceof Server && signOutButton(source),
        themeButton(),
      ),
    );
  }

  start() {
    document.body.append(this.header, this.main);
    addEventListener('hashchange', () => this.onNavigation());
    addEventListener('newlanguage', () => this.filters.update(currentState()));
    addEventListener('keydown', (event) => this.focusSearch(event));
    const { snapshots } = this.source;
    if (snapshots) {
      snapshots.onShown = (snapshot, taken) => this.status.show(snapshot, taken);
      snapshots.onRedraw = () => {
        this.source.generation++;
        this.update();
      };
    }
    this.update();
  }

  onNavigation() {
    const { snapshots } = this.source;
    this.status.dismiss();
    if (snapshots?.noteUserAction()) snapshots.renew();
    else this.update();
  }

  /**
   * Loads the values that the filters offer, unless they are known for this range of time.
   * @param {URLSearchParams} state
   */
  async loadChoices(state) {
    const range = withChanges(new URLSearchParams(), {
      since: state.get('since'),
      until: state.get('until'),
    });
    const key = `${this.source.generation} ${range}`;
    if (key === this.choicesKey) return;
    this.choicesKey = key;
    // A failure here is ignored. The panels report server errors themselves, and the filters in the
    // URL work without the list of choices.
    const result = await this.source.query('choices', range).catch(() => null);
    if (!result || key !== this.choicesKey) return;
    this.filters.setChoices(result.body);
    this.update();
  }

  update() {
    const state = currentState();
    const current = this.tabs.find((tab) => tab.name === state.get('view')) ?? this.tabs[0];
    const losesFocus = this.tabs.some(
      (tab) => tab !== current && tab.view.element.matches(':focus-within'),
    );
    for (const tab of this.tabs) {
      tab.link.href = `#${withChanges(state, { view: tab.name })}`;
      tab.link.setAttribute('aria-current', tab === current ? 'page' : 'false');
      tab.view.element.hidden = tab !== current;
    }
    if (losesFocus) this.main.focus({ preventScroll: true });
    document.title = `${current.title} · farstack`;

    this.status.time.hidden = !current.hasFilters;
    this.filters.element.hidden = !current.hasFilters || !this.filters.offersFrames;
    this.filters.update(state);
    current.view.update(state, this.filters.choices);
    this.range.element.hidden = !current.hasTimeline;
    if (current.hasTimeline) this.range.update(state);
    if (current.hasFilters && this.source.isLive) this.loadChoices(state);
  }

  /** @param {KeyboardEvent} event */
  focusSearch(event) {
    if (event.key !== '/' || document.activeElement?.matches('input, textarea, select')) return;
    const field = [...this.main.querySelectorAll('input')].find(
      (input) => input.type === 'search' && input.offsetParent,
    );
    if (!field) return;
    event.preventDefault();
    field.select();
    field.focus();
  }
}
