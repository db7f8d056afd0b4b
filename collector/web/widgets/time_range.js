/** Buttons for the latest minutes, hours or days. */
class QuickRanges extends Segments {
  constructor() {
    super(
      'Time range',
      [...['15m', '1h', '6h', '1d', '7d'].map((age) => [age, age]), ['', 'All']],
      (since) => navigate({ since, until: null }),
    );
  }

  /** @param {URLSearchParams} state */
  update(state) {
    this.show(state.has('until') ? null : (state.get('since') ?? ''));
  }
}

/** The timeline above the views. It shows the chosen range, so dragging on it zooms in. */
class TimeRange {
  /** @param {Source} source */
  constructor(source) {
    this.timeline = new Timeline('Timeline', source.isLive ? navigate : null);
    this.quick = new QuickRanges();
    this.wider = button('Zoom out', () => this.widen());
    const tools = source.isLive ? [this.wider, this.quick.element] : [];
    this.panel = new Panel(source, 'timeline', 'Timeline', ...tools);
    this.element = this.panel.element;
    this.panel.content.append(this.timeline.element);
  }

  /** @param {URLSearchParams} state */
  update(state) {
    this.quick.update(state);
    this.wider.hidden = !chosenSeconds(state).every(Number.isFinite);
    this.panel.load('timeline', reportParameters(state, { steps: TIMELINE_STEPS }), (answer) => {
      fill(this.panel.caption, formatSummary(answer.summary));
      this.timeline.show(answer);
    });
  }

  widen() {
    const [since, until] = chosenSeconds(currentState());
    const length = until - since;
    navigate({ since: String(Math.max(0, since - length)), until: String(until + length) });
  }
}

/**
 * The ends of the range, each NaN unless it is in Unix seconds.
 * @param {URLSearchParams} state
 */
function chosenSeconds(state) {
  return ['since', 'until'].map((name) => Number(state.get(name) ?? NaN));
}
