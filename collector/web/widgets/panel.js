/**
 * A titled card that shows one report: its content, or why there is none. It asks only when the
 * question has changed, and drops the answers to earlier questions.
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
    this.firstNote = 1; // The one before says what the samples are, as the timeline does.
    this.question = '';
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
   * @param {(answer: Answer) => void} show Not called for an error or an explained emptiness.
   */
  async load(report, parameters, show) {
    const question = `${this.source.generation} ${report}?${parameters}`;
    if (question === this.question) return;
    this.cancel();
    this.question = question;
    const { signal } = this.request;
    this.element.setAttribute('aria-busy', 'true');
    try {
      const answer = await this.source.ask(report, parameters, signal);
      if (signal.aborted) return;
      const { why_empty: whyEmpty, notes = [] } = answer.summary;
      this.say(whyEmpty ?? '');

      if (!whyEmpty) {
        fill(this.notes, ...notes.slice(this.firstNote).map((note) => h('p', {}, note)));
        show(answer);
      }
    } catch (error) {
      if (signal.aborted) return;
      this.say(/** @type {Error} */ (error).message, true);
    }
    this.element.removeAttribute('aria-busy');
  }

  /** Forgets the question, so that the next is asked even if it is the same. */
  cancel() {
    this.request.abort();
    this.request = new AbortController();
    this.question = '';
    this.element.removeAttribute('aria-busy');
  }

  /**
   * Shows a message in place of the content, or without one the content.
   * @param {string} text
   */
  say(text, isError = false) {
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
    if (!rows.length) this.say(whenEmpty);
  }
}
