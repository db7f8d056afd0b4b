/** Buttons that select a recent time range, such as the last hour. */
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
    this.panel.load('timeline', reportParameters(state, { steps: TIMELINE_STEPS }), (result) => {
      fill(this.panel.caption, describeTimeline(result));
      this.timeline.show(result);
    });
  }

  widen() {
    const [since, until] = chosenSeconds(currentState());
    const length = until - since;
    navigate({ since: String(Math.max(0, since - length)), until: String(until + length) });
  }
}

/**
 * Describes what the bars add up to. The summary also counts what Focus and Ignore drop.
 * @param {ReportResult} timeline
 */
function describeTimeline({ summary, body }) {
  /** @type {(key: string) => number} */
  const sum = (key) =>
    body.reduce((/** @type {number} */ total, /** @type {Row} */ row) => total + row[key], 0);
  const [count, weight] = [sum('total_count'), sum('total_weight')];
  if (count >= summary.count) return formatSummary(summary);
  const share = formatPercent((100 * weight) / (summary.weight || 1));
  const whole = formatWeight(summary.weight, summary);
  return `${formatSummary({ ...summary, count, weight })} · ${share} of ${whole}`;
}

/**
 * Returns [since, until] as numbers. An end that is absent or relative, such as "1h", is NaN.
 * @param {URLSearchParams} state
 */
function chosenSeconds(state) {
  return ['since', 'until'].map((name) => Number(state.get(name) ?? NaN));
}
