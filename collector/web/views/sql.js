const MAX_DRAFTS = 12;
const DRAFT_TITLE_LENGTH = 80;

/** The SQL console. It runs the query that is in the URL, and lists the example queries. */
class SqlView {
  /** @param {Source} source */
  constructor(source) {
    this.server = /** @type {Server} */ (source); // An exported page has no SQL view.
    this.query = '';
    // The generation in which the query was last started. A cancelled query must not start again
    // by itself.
    this.startedGeneration = -1;
    /** @type {SqlResult[]} */
    this.statements = [];
    /** @type {string[]} */
    this.exampleQueries = [];
    /** @type {string[]} The newest is first. */
    this.draftTexts = JSON.parse(storedSetting('sessionStorage', 'drafts') || '[]');
    this.editor = h('textarea', {
      class: 'code',
      'aria-label': 'SQL query',
      spellcheck: 'false',
      rows: 12,
      placeholder: 'SELECT * FROM hot_functions ORDER BY self_weight DESC LIMIT 20',
      onkeydown: (event) => {
        if (event.key === 'Enter' && (event.ctrlKey || event.metaKey)) this.run();
      },
    });
    this.progress = new Progress(() => this.cancel());
    const editing = new Panel(
      source,
      'query',
      'Query',
      this.progress.element,
      h('span', { class: 'keys' }, 'Ctrl+Enter'),
      button('Run', () => this.run(), { class: 'primary' }),
    );
    editing.content.append(this.editor);
    editing.showMessage('');
    this.drafts = new Panel(source, 'drafts', 'Your drafts');
    this.drafts.showMessage('');
    this.showDrafts();
    this.examples = new Panel(source, 'examples', 'Examples');
    this.result = new Panel(source, 'result', 'Result');
    this.element = h(
      'div',
      { class: 'console' },
      h('div', { class: 'stack' }, this.examples.element, this.drafts.element),
      h('div', { class: 'stack' }, editing.element, this.result.element),
    );
    addEventListener('pagehide', () => this.editor.value !== this.query && this.keepDraft());
  }

  /** @param {URLSearchParams} state */
  update(state) {
    this.examples.load('examples', new URLSearchParams(), ({ body }) => {
      /** @type {Row[]} */
      const examples = body;
      this.exampleQueries = examples.map(({ sql }) => sql);
      fill(
        this.examples.content,
        ...examples.map(({ title, sql }) => button(title, () => this.run(sql))),
      );
    });

    const sql = state.get('sql') ?? '';
    if (sql === this.query && this.startedGeneration === this.server.generation) return;
    if (sql !== this.query) {
      this.edit(sql);
      this.query = sql;
      this.clearResult();
    }
    this.start();
  }

  run(sql = this.editor.value || this.editor.placeholder) {
    this.edit(sql);
    if (sql === this.query) this.start();
    else navigate({ sql });
  }

  /** Runs the query of the URL, in place of any that is running. */
  start() {
    const sql = this.query;
    this.startedGeneration = this.server.generation;
    this.stop();
    if (!sql) {
      this.result.showMessage(
        'Choose an example, or query the views samples, stacks, stack_frames, ' +
          'stack_functions, hot_stacks, hot_functions, hosts, coverage, spans, losses and binaries.',
      );
      return;
    }
    if (this.result.content.hidden) this.result.showMessage('The query is running.');
    const parameters = new URLSearchParams({ sql, shape: 'table', preview: '1' });
    const loading = this.result.load('sql', parameters, ({ body }) => this.showResult(body));
    this.progress.follow('Running…', loading);
  }

  /** @param {SqlTable[]} tables */
  showResult(tables) {
    const earlier = this.statements;
    this.statements = tables.map(
      (table, index) =>
        new SqlResult(this.server, this.query, index + 1, table, tables.length === 1),
    );
    fill(this.result.content, ...this.statements.map((each) => each.element));
    earlier.forEach((each, index) => {
      each.cancel();
      if (each.order) this.statements[index]?.sort(each.order);
    });
  }

  stop() {
    this.result.cancel();
    this.progress.stop();
    for (const each of this.statements) each.cancel();
  }

  clearResult(message = 'The query is running.') {
    this.stop();
    this.statements = [];
    fill(this.result.content);
    this.result.showMessage(message);
  }

  cancel() {
    this.clearResult('The query was cancelled.');
    this.editor.focus({ preventScroll: true });
  }

  /**
   * Replaces the editor's text, and keeps what the user had written there.
   * @param {string} sql
   */
  edit(sql) {
    if (sql === this.editor.value) return;
    this.keepDraft();
    this.editor.value = sql;
  }

  keepDraft() {
    const text = this.editor.value;
    if (!text.trim() || this.exampleQueries.includes(text)) return;
    this.draftTexts = [text, ...this.draftTexts.filter((each) => each !== text)].slice(
      0,
      MAX_DRAFTS,
    );
    storedSetting('sessionStorage', 'drafts', JSON.stringify(this.draftTexts));
    this.showDrafts();
  }

  showDrafts() {
    this.drafts.element.hidden = !this.draftTexts.length;
    fill(
      this.drafts.content,
      ...this.draftTexts.map((text) =>
        button(text.trim().replace(/\s+/g, ' ').slice(0, DRAFT_TITLE_LENGTH), () => {
          this.edit(text);
          this.editor.focus();
        }),
      ),
    );
  }
}
