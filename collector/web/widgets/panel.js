/**
 * A titled card that shows one report, or a message that says why it cannot. It sends a query only
 * when the parameters have changed, and ignores responses to earlier queries.
 */
class Panel {
  /**
   * @param {Source} source
   * @param {string} id
   * @param {string} title
   * @param {Child[]} tools
   */
  constructor(source, id, title, ...tools) {
    this.source = source;
    // The index of the first note to show. Note 0 describes the samples, as the timeline does.
    this.firstNote = 1;
    this.queryKey = '';
    this.shown = { generation: source.generation, query: '' };
    this.request = new AbortController();
    this.caption = h('span', { class: 'caption' });
    this.message = h('p', { class: 'message', hidden: true, role: 'status' });
    this.content = h('div', { class: 'content', hidden: true });
    this.notes = h('div', { class: 'notes' });
    this.element = h(
      'section',
      { class: 'panel', id, 'aria-label': title },
      h('header', {}, h('h2', {}, title), this.caption, h('div', { class: 'tools' }, ...tools)),
      this.message,
      this.content,
      this.notes,
    );
  }

  /**
   * @param {string} report
   * @param {URLSearchParams} parameters
   * @param {(result: ReportResult) => void} show Not called on an error or `why_empty`.
   */
  async load(report, parameters, show) {
    const { generation, snapshots } = this.source;
    const query = `${report}?${parameters}`;
    const queryKey = `${generation} ${query}`;
    if (queryKey === this.queryKey) return;
    this.cancel();
    this.queryKey = queryKey;
    const { signal } = this.request;
    this.element.setAttribute('aria-busy', 'true');
    // A panel that was out of view at a refresh must not show its old numbers beside the new ones.
    if (generation !== this.shown.generation && snapshots && !snapshots.redrawing)
      this.element.classList.add('outdated');
    try {
      const result = await this.source.query(report, parameters, signal);
      if (signal.aborted) return;
      const { why_empty: whyEmpty, notes = [] } = result.summary;
      noteLanguages(result.summary);
      if (result.summary.event)
        dispatchEvent(new CustomEvent('eventshown', { detail: result.summary }));
      const restorePosition = query === this.shown.query ? rememberPosition(this.content) : null;
      this.shown = { generation, query };
      this.showMessage(whyEmpty ?? '');

      if (!whyEmpty) {
        fill(this.notes, ...notes.slice(this.firstNote).map((note) => h('p', {}, note)));
        show(result);
        restorePosition?.();
      }
    } catch (error) {
      if (signal.aborted) return;
      this.showMessage(/** @type {Error} */ (error).message, true);
    }
    this.element.classList.remove('outdated');
    this.element.removeAttribute('aria-busy');
  }

  /**
   * Aborts the current query. The next load() sends a query even if the parameters are the same.
   */
  cancel() {
    this.request.abort();
    this.request = new AbortController();
    this.queryKey = '';
    this.element.removeAttribute('aria-busy');
  }

  /**
   * Shows a message instead of the content. An empty text shows the content again.
   * @param {string} text
   */
  showMessage(text, isError = false) {
    fill(this.message, text);
    fill(this.caption);
    fill(this.notes);
    this.message.classList.toggle('error', isError);
    this.message.hidden = !text;
    this.content.hidden = Boolean(text);
  }

  /**
   * Shows rows as a table.
   * @param {Column[]} columns
   * @param {Row[]} rows
   * @param {string} whenEmpty
   */
  tabulate(columns, rows, whenEmpty) {
    const table = new Table();
    table.show(columns, rows);
    fill(this.content, table.element);
    if (!rows.length) this.showMessage(whenEmpty);
  }
}

/**
 * Notes how far the page and a panel's content are scrolled, and how many rows its tables show. The
 * function that it returns restores all that, after the content has been drawn again.
 * @param {HTMLElement} content
 */
function rememberPosition(content) {
  const tables = () => [...content.querySelectorAll('.table')];
  const scrollers = () => [
    document.documentElement,
    ...content.querySelectorAll('.table, .scroller'),
  ];
  const rowCounts = tables().map((table) => table.querySelectorAll('tr').length);
  const offsets = scrollers().map((each) => ({ left: each.scrollLeft, top: each.scrollTop }));
  return () => {
    tables().forEach((table, index) => {
      const more = /** @type {HTMLElement | null} */ (table.querySelector('.more'));
      while (more && !more.hidden && table.querySelectorAll('tr').length < rowCounts[index])
        more.click();
    });
    scrollers().forEach((each, index) => each.scrollTo(offsets[index] ?? {}));
  };
}
