const PROGRESS_TICK_MS = 1000;

/** Says that a request is under way and for how long, and offers to cancel it. */
class Progress {
  /** @param {() => void} cancel */
  constructor(cancel) {
    this.text = h('span', { role: 'status' });
    this.elapsed = h('span', { class: 'muted' });
    this.element = h(
      'span',
      { class: 'progress', hidden: true },
      this.text,
      this.elapsed,
      button('Cancel', cancel),
    );
    /** @type {number | undefined} */
    this.timer = undefined;
  }

  /**
   * Shows the text until the work ends, or until other work replaces it.
   * @param {string} text
   * @param {Promise<void>} work
   */
  async follow(text, work) {
    const start = performance.now();
    clearInterval(this.timer);
    const timer = setInterval(
      () => fill(this.elapsed, `${Math.round((performance.now() - start) / 1000)} s`),
      PROGRESS_TICK_MS,
    );
    this.timer = timer;
    fill(this.text, text);
    fill(this.elapsed);
    this.element.hidden = false;
    await work;
    if (timer === this.timer) this.stop();
  }

  stop() {
    clearInterval(this.timer);
    this.element.hidden = true;
  }
}
