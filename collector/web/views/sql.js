const SQL_ROWS = '10000';

/** The SQL console. It runs the query that is in the URL, and lists the example queries. */
class SqlView {
  /** @param {Source} source */
  constructor(source) {
    this.query = '';
    this.editor = h('textarea', {
      class: 'code',
      'aria-label': 'SQL query',
      spellcheck: 'false',
      rows: 12,
      placeholder: 'SELECT * FROM hot_functions ORDER BY self_weight DESC LIMIT 20',
      onkeydown: (event) => event.key === 'Enter' && (event.ctrlKey || event.metaKey) && this.run(),
    });
    const editing = new Panel(
      source,
      'query',
      'Query',
      h('span', { class: 'keys' }, 'Ctrl+Enter'),
      button('Run', () => this.run(), { class: 'primary' }),
    );
    editing.content.append(this.editor);
    editing.showMessage('');
    this.examples = new Panel(source, 'examples', 'Examples');
    this.result = new Panel(source, 'result', 'Result');
    this.element = h(
      'div',
      { class: 'console' },
      this.examples.element,
      h('div', { class: 'stack' }, editing.element, this.result.element),
    );
  }

  /** @param {URLSearchParams} state */
  update(state) {
    this.examples.load('examples', new URLSearchParams(), ({ body }) =>
      fill(
        this.examples.content,
        ...body.map((/** @type {Row} */ { title, sql }) => button(title, () => this.run(sql))),
      ),
    );

    const sql = state.get('sql') ?? '';
    if (sql !== this.query) this.editor.value = sql;
    this.query = sql;
    if (!sql) {
      this.result.cancel();
      this.result.showMessage(
        'Choose an example, or query the views samples, stacks, stack_frames, ' +
          'stack_functions, hot_stacks, hot_functions, hosts, coverage, spans, losses and binaries.',
      );
      return;
    }
    this.result.load('sql', new URLSearchParams({ sql, limit: SQL_ROWS }), ({ body }) => {
      const isCut = body.length >= Number(SQL_ROWS);
      fill(this.result.caption, (isCut ? 'the first ' : '') + plural(body.length, 'row'));
      this.result.tabulate(resultColumns(body), body, 'The query gave no rows.');
    });
  }

  run(sql = this.editor.value || this.editor.placeholder) {
    this.editor.value = sql;
    if (sql !== this.query) {
      navigate({ sql });
      return;
    }
    this.result.cancel();
    this.update(currentState());
  }
}

/**
 * @param {Row[]} rows
 * @returns {Column[]}
 */
function resultColumns(rows) {
  return Object.keys(rows[0] ?? {}).map((key) => ({
    key,
    title: key,
    kind: rows.some((row) => typeof row[key] === 'string') ? 'text' : 'number',
  }));
}
