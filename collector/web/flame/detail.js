/**
 * @typedef {Summary & {base_weight?: number, matched_weight?: number,
 *   base_matched_weight?: number}} FlameSummary
 */

/** Loads a flame graph that has more of the nodes that the server cut, for a zoom or a search. */
class FlameDetail {
  /**
   * @param {Source} source
   * @param {() => void} onDone
   */
  constructor(source, onDone) {
    this.source = source;
    this.onDone = onDone;
    this.key = '';
    this.request = new AbortController();
    /** @type {{tree: FlameTree, summary: FlameSummary} | null} */
    this.result = null;
    this.error = '';
    this.isPending = false;
  }

  /**
   * Starts to load the graph with these parameters, unless that has been done.
   * @param {URLSearchParams | null} parameters null drops the graph.
   * @param {number} delayMs A request that is replaced within this time is never sent.
   */
  async want(parameters, delayMs = 0) {
    const key = String(parameters ?? '');
    if (key === this.key) return;
    this.request.abort();
    this.request = new AbortController();
    Object.assign(this, { key, result: null, error: '', isPending: Boolean(parameters) });
    if (!parameters) return;
    const { signal } = this.request;
    await new Promise((resolve) => setTimeout(resolve, delayMs));
    try {
      if (signal.aborted) return;
      const { body, summary } = await this.source.query('flame', parameters, signal);
      if (signal.aborted) return;
      this.error = summary.why_empty ?? '';
      if (!this.error) this.result = { tree: new FlameTree(body), summary };
    } catch (error) {
      if (signal.aborted) return;
      this.error = /** @type {Error} */ (error).message;
    }
    this.isPending = false;
    this.onDone();
  }
}
