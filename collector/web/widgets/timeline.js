const TIMELINE_STEPS = '120';
const TIMELINE_AXIS_PX = 18;
const MIN_DRAG_PX = 3;
const TICK_SECONDS = [
  1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800,
  604800, 2592000, 31536000,
];

/** A bar chart of cost over time. The user can select a range with the pointer or the keyboard. */
class Timeline {
  /**
   * @param {string} label
   * @param {((range: {since: string, until: string}) => void) | null} onRange
   */
  constructor(label, onRange) {
    this.onRange = onRange;
    /** @type {Row[]} */
    this.rows = [];
    /** @type {Summary | null} */
    this.summary = null;
    /** @type {string[]} */
    this.changes = [];
    /** @type {number[] | null} A range to highlight, in Unix seconds. */
    this.marked = null;
    // The selection in progress runs from the anchor step to the cursor step. Each is -1 if unset.
    this.anchor = -1;
    this.cursor = -1;
    this.pressedX = 0;

    const keys = PHONE.matches ? '' : ', or use ← → with Shift, then Enter';
    this.hint = onRange ? `Drag to choose a range${keys}` : '';
    this.readout = h('p', { class: 'readout', 'aria-live': 'polite' }, this.hint);
    this.canvas = h('canvas', {
      tabindex: 0,
      role: 'application',
      'aria-label': label,
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.setCursor(this.stepAt(event), this.anchor),
      onpointerup: (event) =>
        this.endSelection(
          this.anchor !== this.cursor || Math.abs(event.clientX - this.pressedX) >= MIN_DRAG_PX,
        ),
      onpointerleave: () => this.setCursor(-1),
      onblur: () => this.setCursor(-1),
      onkeydown: (event) => this.onKey(event),
    });
    this.element = h('div', { class: 'timeline' }, this.canvas, this.readout);
    repaintOnChange(this.canvas, () => this.paint());
  }

  /** @param {ReportResult} result */
  show({ body, summary }) {
    this.rows = body;
    this.summary = summary;
    const changes = this.rows.filter((row) => row.change);
    this.changes = changes.map((row) => `Cost ${row.change} at ${formatTime(row.time)}`);
    this.setCursor(-1);
  }

  /** @param {PointerEvent} event */
  stepAt(event) {
    if (!this.rows.length) return -1;
    const { left, width } = this.canvas.getBoundingClientRect();
    const [start, end] = this.span();
    const time = start + ((end - start) * (event.clientX - left)) / width;
    const step = this.rows.findIndex((row) => time < row.time + row.duration);
    return step < 0 ? this.rows.length - 1 : step;
  }

  /** Returns the [start, end] times of a range of steps, by default of all steps. */
  span(one = 0, other = this.rows.length - 1) {
    const [first, last] = [this.rows[Math.min(one, other)], this.rows[Math.max(one, other)]];
    return [first.time, last.time + last.duration];
  }

  /** @param {PointerEvent} event */
  press(event) {
    if (!this.onRange || event.button) return;
    this.pressedX = event.clientX;
    this.canvas.setPointerCapture(event.pointerId);
    this.setCursor(this.stepAt(event), this.stepAt(event));
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    if (!this.rows.length || event.altKey || event.ctrlKey || event.metaKey) return;
    const move = {
      ArrowLeft: -1,
      ArrowRight: 1,
      PageUp: -10,
      PageDown: 10,
      Home: -Infinity,
      End: Infinity,
    }[event.key];
    if (move) {
      const anchor = this.anchor < 0 ? Math.max(this.cursor, 0) : this.anchor;
      this.setCursor(
        clamp(this.cursor + move, 0, this.rows.length - 1),
        event.shiftKey ? anchor : -1,
      );
    } else if (event.key === 'Enter') {
      if (this.anchor < 0) this.anchor = this.cursor;
      this.endSelection(true);
    } else if (event.key === 'Escape') {
      this.setCursor(-1);
    } else {
      return;
    }
    event.preventDefault();
  }

  /** @param {boolean} shouldApply False for a click without a drag, which selects nothing. */
  endSelection(shouldApply) {
    if (shouldApply && this.anchor >= 0) {
      const [since, until] = this.span(this.anchor, this.cursor).map(String);
      this.onRange?.({ since, until });
    }
    this.setCursor(this.cursor);
  }

  /** @param {number} cursor */
  setCursor(cursor, anchor = -1) {
    this.cursor = cursor;
    this.anchor = anchor;
    fill(this.readout, this.describe());
    this.paint();
  }

  describe() {
    const isOneBucket = this.onRange && this.rows.length === 1;
    const hint = isOneBucket ? 'The samples are stored in no smaller steps than this' : this.hint;
    if (this.cursor < 0 || !this.summary)
      return [...this.changes, hint].filter(Boolean).join(' · ');
    const row = this.rows[this.cursor];
    const [start, end] = this.span(this.anchor < 0 ? this.cursor : this.anchor, this.cursor);
    const range = formatRange(start, end);
    if (this.anchor >= 0) return `${range} · ${formatDuration(end - start)}`;
    if (hasNoCoverage(row)) return `${range} · no agent was watching`;
    const cost = this.summary.is_clock
      ? `${formatCores(row.total_cores)} ${rateUnit(this.summary)}`
      : formatWeight(row.total_weight, this.summary);
    return [range, cost, plural(row.total_count, 'sample'), row.change, isOneBucket && hint]
      .filter(Boolean)
      .join(' · ');
  }

  paint() {
    const { rows, summary, canvas } = this;
    if (!rows.length || !summary || !canvas.clientWidth) return;
    const context = resetCanvas(canvas);
    const [width, floor] = [canvas.clientWidth, canvas.clientHeight - TIMELINE_AXIS_PX];
    const [start, end] = this.span();
    /** @param {number} time */
    const x = (time) => Math.round((width * (clamp(time, start, end) - start)) / (end - start));
    const values = rows.map((row) =>
      summary.is_clock ? (row.total_cores ?? 0) : row.total_weight,
    );
    const peak = Math.max(...values);
    const [bar, active, absent, alarm] = ['chart', 'accent', 'sunken', 'bad'].map(themeColor);
    const chosen = this.anchor < 0 ? this.marked : this.span(this.anchor, this.cursor);

    rows.forEach((row, step) => {
      const [left, right] = [x(row.time), x(row.time + row.duration)];
      const height = values[step] && Math.max(1, ((floor - 16) * values[step]) / peak);
      const isChosen = chosen && row.time >= chosen[0] && row.time < chosen[1];
      context.fillStyle = absent;
      if (hasNoCoverage(row)) context.fillRect(left, 16, right - left, floor - 16);
      context.fillStyle = isChosen || step === this.cursor ? active : bar;
      context.fillRect(left, floor - height, Math.max(1, right - left - 1), height);
      context.fillStyle = alarm;
      if (row.change) context.fillRect(left - 1, 14, 2, floor - 14);
    });
    if (chosen) {
      context.fillStyle = themeColor('selection');
      context.fillRect(x(chosen[0]), 14, x(chosen[1]) - x(chosen[0]), floor - 14);
    }

    context.font = `11px ${themeColor('sans')}`;
    context.fillStyle = themeColor('muted');
    context.fillText(
      `peak ${formatWeight(summary.is_clock ? peak * 1e9 : peak, summary, 1)}`,
      0,
      7,
    );
    for (const [time, text] of timeTicks(start, end, width / 100)) {
      context.fillRect(x(time), floor, 1, 5);
      const fits = x(time) + 4 + context.measureText(text).width <= width;
      if (fits) context.fillText(text, x(time) + 4, floor + 11);
    }
  }
}

/** @param {Row} row */
function hasNoCoverage(row) {
  return row.total_percent === null && row.total_cores === null && !row.total_count;
}

/**
 * Returns [time, label] pairs for the axis, at round local times.
 * @param {number} start
 * @param {number} end
 * @param {number} maxTicks
 */
function timeTicks(start, end, maxTicks) {
  const minStep = (end - start) / maxTicks;
  const step = TICK_SECONDS.find((seconds) => seconds >= minStep) ?? minStep;
  const offset = utcOffset(start);
  /** @type {[number, string][]} */
  const ticks = [];
  for (let time = Math.ceil((start + offset) / step) * step - offset; time < end; time += step) {
    const text = formatTime(time);
    const isDay = step >= 86400 || (step >= 3600 && text.endsWith('00:00:00'));
    ticks.push([time, isDay ? text.slice(0, 10) : text.slice(11, step < 60 ? 19 : 16)]);
  }
  return ticks;
}
