// The result of one SQL statement, and the files that are made from it.

/**
 * A whole result is sorted and saved in the browser, so it stays what the page shows. For one that
 * the server has cut, the statement runs again, so that all of its rows take part.
 */
class SqlResult {
  /**
   * @param {Server} server
   * @param {string} sql The whole query.
   * @param {number} statement The first is 1.
   * @param {SqlTable} table
   * @param {boolean} isAlone The query has no other statement.
   */
  constructor(server, sql, statement, table, isAlone) {
    this.server = server;
    this.parameters = new URLSearchParams({ sql, statement: `${statement}`, shape: 'table' });
    this.fileName = isAlone ? 'query' : `query-${statement}`;
    this.unsorted = table;
    this.table = table;
    this.order = 0;
    this.request = new AbortController();
    this.progress = new Progress(() => this.cancel());
    this.grid = new LongTable((order) => this.sort(order));
    this.caption = h('span', { class: 'caption' });
    this.error = h('p', { class: 'message error', role: 'status', hidden: true });
    this.element = h(
      'div',
      { class: 'statement' },
      h(
        'header',
        {},
        h('h2', {}, isAlone ? 'Result' : `Statement ${statement}`),
        this.caption,
        h(
          'div',
          { class: 'tools' },
          this.progress.element,
          button('Download CSV', () => this.save('csv')),
          button('Download JSON', () => this.save('json')),
        ),
      ),
      this.error,
      this.grid.element,
    );
    this.show(table, 0);
  }

  /**
   * @param {SqlTable} table
   * @param {number} order
   */
  show(table, order) {
    this.table = table;
    this.order = order;
    const count = plural(table.rows.length, 'row');
    const cut = `The first ${count}. Sorting and downloading run the statement again, on all rows.`;
    fill(this.caption, table.is_cut ? cut : count);
    this.grid.show(table, order);
  }

  /** @param {number} order */
  sort(order) {
    const { columns, rows, is_cut: isCut } = this.unsorted;
    if (!isCut) {
      this.show({ columns, rows: sortedCells(rows, order) }, order);
      return;
    }
    const parameters = withChanges(this.parameters, { preview: '1', 'order-by': `${order}` });
    this.runAgain('Sorting…', async (signal) => {
      const { body } = await this.server.query('sql', parameters, signal);
      if (!signal.aborted) this.show(body[0], order);
    });
  }

  /** @param {'csv' | 'json'} format */
  save(format) {
    const name = `${this.fileName}.${format}`;
    if (!this.table.is_cut) {
      saveFile(
        new Blob([format === 'csv' ? tableAsCsv(this.table) : tableAsJson(this.table)]),
        name,
      );
      return;
    }
    const parameters = withChanges(this.parameters, {
      format,
      'all-rows': '1',
      'order-by': this.order ? `${this.order}` : null,
    });
    this.runAgain('Downloading…', async (signal) =>
      saveFile((await this.server.download('sql', parameters, signal)).content, name),
    );
  }

  /**
   * @param {string} text
   * @param {(signal: AbortSignal) => Promise<void>} work
   */
  async runAgain(text, work) {
    this.cancel();
    const { signal } = this.request;
    this.error.hidden = true;
    this.element.setAttribute('aria-busy', 'true');
    const done = work(signal).catch((error) => {
      if (signal.aborted) return;
      fill(this.error, error.message);
      this.error.hidden = false;
    });
    await this.progress.follow(text, done);
    if (!signal.aborted) this.element.removeAttribute('aria-busy');
  }

  cancel() {
    this.request.abort();
    this.request = new AbortController();
    this.progress.stop();
    this.element.removeAttribute('aria-busy');
  }
}

/**
 * Returns a sorted copy of the rows. As in the server's table_sort, numbers come before text, and
 * nulls come last in both directions.
 * @param {Cells[]} rows
 * @param {number} order As in LongTable.
 */
function sortedCells(rows, order) {
  const column = Math.abs(order) - 1;
  return [...rows].sort((left, right) => {
    const [a, b] = [left[column], right[column]];
    if (a === null || b === null) return Number(a === null) - Number(b === null);
    const byType = Number(typeof a === 'string') - Number(typeof b === 'string');
    return Math.sign(order) * (byType || Number(a > b) - Number(a < b));
  });
}

/**
 * Follows the rules of collector/table/render.c. Text that a spreadsheet would run as a formula gets
 * an apostrophe in front.
 * @param {SqlTable} table
 */
function tableAsCsv({ columns, rows }) {
  /** @param {Cells[number]} value */
  const field = (value) => {
    if (typeof value !== 'string') return `${value ?? ''}`;
    const text = /^[=+\-@\t\r\n]/.test(value) ? `'${value}` : value;
    return !text || /[",;\t\r\n]/.test(text) ? `"${text.replace(/"/g, '""')}"` : text;
  };
  return [columns, ...rows].map((cells) => `${cells.map(field).join(',')}\n`).join('');
}

/**
 * Writes the form that the server gives for shape=table. JSON.stringify refuses a BigInt.
 * @param {SqlTable} table
 */
function tableAsJson({ columns, rows }) {
  /** @param {Cells} cells */
  const list = (cells) =>
    `[${cells.map((v) => (typeof v === 'bigint' ? v : JSON.stringify(v))).join(', ')}]`;
  const lines = rows.map((cells) => `\n  ${list(cells)}`).join(',');
  return `[{"columns": ${list(columns)}, "rows": [${lines}]}]\n`;
}
