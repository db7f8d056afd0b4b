// About this many rows fit on the tallest screen. As many again are drawn above and below them.
const SCREEN_ROWS = 70;
const LONG_TABLE_ROW_PX = 26; // sql.css gives the rows this height.
const MAX_RESERVED_CHARACTERS = 120;

/**
 * @typedef {(string | number | bigint | null)[]} Cells
 * @typedef {{columns: string[], rows: Cells[], is_cut?: boolean}} SqlTable
 */

/**
 * A table that draws only the rows near the visible ones, so that it can hold very many. Columns go
 * by their position, because their names can repeat. An order is a column's position, counted from
 * 1 and negative for descending, or 0 for none.
 */
class LongTable {
  /** @param {(order: number) => void} onSort */
  constructor(onSort) {
    this.onSort = onSort;
    /** @type {Cells[]} */
    this.rows = [];
    /** @type {string[]} */
    this.kinds = [];
    this.firstDrawn = -1;
    this.head = h('tr');
    this.body = h('tbody');
    this.table = h('table', {}, h('thead', {}, this.head), this.body);
    this.extent = h('div', {}, this.table);
    this.element = h(
      'div',
      { class: 'table long', tabindex: 0, onscroll: () => this.draw() },
      this.extent,
    );
  }

  /**
   * @param {SqlTable} table Its rows are already in the order.
   * @param {number} order
   */
  show({ columns, rows }, order) {
    const focused = [...this.head.querySelectorAll('button')].findIndex((e) => e.matches(':focus'));
    this.rows = rows;
    this.kinds = columns.map((_, index) =>
      rows.some((row) => typeof row[index] === 'string') ? 'text' : 'number',
    );
    fill(this.head, ...columns.map((title, index) => this.heading(title, index, order)));
    this.head.querySelectorAll('button')[focused]?.focus({ preventScroll: true });
    this.table.setAttribute('aria-rowcount', `${rows.length + 1}`);
    this.element.scrollTop = 0;
    this.firstDrawn = -1;
    this.draw();
  }

  /**
   * @param {string} title
   * @param {number} index
   * @param {number} order
   */
  heading(title, index, order) {
    const kind = this.kinds[index];
    const first = kind === 'number' ? -(index + 1) : index + 1;
    const direction = Math.abs(order) === index + 1 && (order > 0 ? 'ascending' : 'descending');
    const heading = h(
      'th',
      { scope: 'col', class: kind, 'aria-sort': direction },
      button(title, () => this.onSort(order === first ? -first : first)),
    );
    // The column has room for the rows that are not drawn, so it keeps its width during scrolling.
    const longest = this.rows.reduce(
      (most, row) => Math.max(most, `${row[index] ?? ''}`.length),
      0,
    );
    heading.style.minWidth = `${Math.min(longest, MAX_RESERVED_CHARACTERS)}ch`;
    return heading;
  }

  draw() {
    const screen = Math.floor(this.element.scrollTop / LONG_TABLE_ROW_PX / SCREEN_ROWS);
    const first = Math.max(0, screen - 1) * SCREEN_ROWS;
    if (first === this.firstDrawn) return;
    this.firstDrawn = first;
    const drawn = this.rows.slice(first, first + 4 * SCREEN_ROWS);
    const after = this.rows.length - first - drawn.length;
    this.extent.style.padding = `${first * LONG_TABLE_ROW_PX}px 0 ${after * LONG_TABLE_ROW_PX}px`;
    fill(this.body, ...drawn.map((cells, index) => this.row(cells, first + index)));
  }

  /**
   * @param {Cells} cells
   * @param {number} index
   */
  row(cells, index) {
    return h(
      'tr',
      { 'aria-rowindex': index + 2 },
      ...cells.map((value, column) =>
        h(
          'td',
          { class: this.kinds[column] },
          value === null ? h('span', { class: 'muted' }, '–') : String(value),
        ),
      ),
    );
  }
}
