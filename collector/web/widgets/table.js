// Sortable tables, and the column definitions that several views share.

/**
 * @typedef {object} Column
 * @property {string} key
 * @property {string} title
 * @property {'number' | 'name' | 'key' | 'text' | 'minor'} [kind] A name column takes the remaining
 *   width. A key column is as wide as its names, up to a limit.
 * @property {boolean} [isSubject] It says what a row is about, so on a phone it precedes the numbers.
 * @property {(value: any, row: Row) => Child} [format] Is not called for a null value.
 * @property {(row: Row) => number} [bar] The percentage of the cell to fill.
 */

const ROWS_AT_A_TIME = 100;

const PHONE = matchMedia('(max-width: 700px)');

// A listener of each table would keep the table alive after its panel has dropped it.
PHONE.addEventListener('change', () => {
  for (const table of document.querySelectorAll('.table'))
    table.dispatchEvent(new Event('arrange'));
});

/** A sortable table. It renders only the first rows until the user asks for more. */
class Table {
  /** @param {(order: string) => void} [onSort] Replaces local sorting, to keep it in the URL. */
  constructor(onSort) {
    this.onSort = onSort ?? ((order) => this.show(this.columns, this.rows, order));
    /** @type {Column[]} */
    this.columns = [];
    /** @type {Row[]} */
    this.rows = [];
    this.order = '';
    this.body = h('tbody', { onkeydown: (event) => this.moveFocus(event) });
    this.head = h('tr');
    this.more = button('', () => this.extend(), { class: 'more' });
    /** @type {(row: Row) => boolean} */
    this.isSelected = () => false;
    this.element = h(
      'div',
      { class: 'table', onarrange: () => this.show(this.columns, this.rows, this.order) },
      h('table', {}, h('thead', {}, this.head), this.body),
      this.more,
    );
  }

  /**
   * @param {Column[]} columns
   * @param {Row[]} rows
   * @param {string} order A column key, prefixed with `-` for descending. Empty keeps the order.
   */
  show(columns, rows, order = '') {
    const focused = [...this.head.querySelectorAll('button')].findIndex((e) => e.matches(':focus'));
    this.columns = columns;
    this.order = order;
    this.rows = order ? sortedRows(rows, order) : rows;
    fill(this.head, ...arranged(columns).map((column) => this.heading(column, order)));
    this.head.querySelectorAll('button')[focused]?.focus();
    fill(this.body);
    this.extend();
  }

  /**
   * @param {Column} column
   * @param {string} order
   */
  heading({ key, title, kind }, order) {
    const [first, second] = kind === 'number' ? [`-${key}`, key] : [key, `-${key}`];
    const direction = (order === key && 'ascending') || (order === `-${key}` && 'descending');
    return h(
      'th',
      { scope: 'col', class: kind, 'aria-sort': direction },
      button(title, () => this.onSort(order === first ? second : first)),
    );
  }

  extend() {
    const shown = this.body.rows.length;
    const columns = arranged(this.columns);
    for (const row of this.rows.slice(shown, shown + Math.max(ROWS_AT_A_TIME, shown))) {
      this.body.append(h('tr', {}, ...columns.map((column) => tableCell(column, row))));
    }
    // The whole table is a single Tab stop, and the arrow keys move between its rows.
    this.rowButtons().forEach((each, index) => {
      each.tabIndex = index ? -1 : 0;
    });
    const left = this.rows.length - this.body.rows.length;
    this.more.hidden = !left;
    fill(this.more, `Show more (${formatCount(left)} left)`);
    this.select(this.isSelected);
  }

  /** @param {(row: Row) => boolean} isSelected */
  select(isSelected) {
    this.isSelected = isSelected;
    [...this.body.rows].forEach((element, index) => {
      element.setAttribute('aria-current', `${isSelected(this.rows[index])}`);
    });
  }

  rowButtons() {
    return [...this.body.querySelectorAll('button')];
  }

  /** @param {KeyboardEvent} event */
  moveFocus(event) {
    const step = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: 10,
      PageUp: -10,
      End: Infinity,
      Home: -Infinity,
    }[event.key];
    const buttons = this.rowButtons();
    const from = buttons.findIndex((each) => each === event.target);
    if (!step || from < 0) return;
    event.preventDefault();
    const next = buttons[clamp(from + step, 0, buttons.length - 1)];
    for (const each of buttons) each.tabIndex = each === next ? 0 : -1;
    next.focus();
  }
}

/**
 * Returns the columns in the order in which they are shown. On a phone, those that say what a row
 * is about come first, and minor ones last.
 * @param {Column[]} columns
 */
function arranged(columns) {
  if (!PHONE.matches || !columns.some((column) => column.isSubject)) return columns;
  /** @type {(column: Column) => number} */
  const place = (column) => {
    if (column.isSubject || (column === columns[0] && column.kind !== 'number')) return 0;
    return column.kind === 'minor' ? 2 : 1;
  };
  return [...columns].sort((a, b) => place(a) - place(b));
}

/**
 * Returns a sorted copy of the rows. Nulls come last in both directions.
 * @param {Row[]} rows
 * @param {string} order
 */
function sortedRows(rows, order) {
  const key = order.replace(/^-/, '');
  const direction = key === order ? 1 : -1;
  return [...rows].sort(({ [key]: a }, { [key]: b }) => {
    if (a === null || b === null) return Number(a === null) - Number(b === null);
    return direction * (Number(a > b) - Number(a < b));
  });
}

/**
 * @param {Column} column
 * @param {Row} row
 */
function tableCell({ key, kind, format = String, bar }, row) {
  const value = row[key] ?? null;
  const cell = h(
    'td',
    { class: kind },
    value === null ? h('span', { class: 'muted' }, '–') : format(value, row),
  );
  if (kind === 'name' || kind === 'key' || kind === 'minor')
    cell.title = printable(String(value ?? ''));
  if (key === 'function' && row.has_namesake) cell.dataset.module = printable(row.module);
  if (bar && value !== null) {
    cell.classList.add('bar');
    cell.classList.toggle('estimate', Boolean(row[`${key}_error`]));
    cell.style.setProperty('--filled', `${clamp(bar(row), 0, 100)}%`);
  }
  return cell;
}

/** @type {(key: string, title: string, format?: (value: number) => string) => Column} */
const numberColumn = (key, title, format = formatCount) => ({ key, title, kind: 'number', format });

/** @type {(key: string, title: string) => Column} */
const percentColumn = (key, title) => ({
  ...numberColumn(key, title),
  format: (percent, row) => formatPercent(percent) + formatError(row[`${key}_error`]),
  bar: (row) => row[key],
});

/**
 * Returns a cost column, which shows cores for a clock event and a count for any other event.
 * @param {string} prefix The prefix of the column's key, such as "self_".
 * @param {string} title The text before the unit in the heading.
 * @param {Summary} summary
 */
function costColumn(prefix, title, summary) {
  const heading = `${title} ${summary.is_clock ? rateUnit(summary) : 'events'}`.trim();
  return numberColumn(
    prefix + (summary.is_clock ? 'cores' : 'weight'),
    heading[0].toUpperCase() + heading.slice(1),
    summary.is_clock ? formatCores : formatCount,
  );
}

/** @type {(title: string) => Column} A column of links to function details. */
const functionColumn = (title) => ({
  key: 'function',
  title,
  kind: 'name',
  isSubject: true,
  format: (name, row) => functionLink(name, row),
});

/**
 * Returns a link to a function's details. A runtime's function has the colour of its language and
 * the name of its file beside it.
 * @param {string} name
 * @param {Located} located
 */
function functionLink(name, located) {
  if (/^\[\w+\]$/.test(name)) return h('span', { class: 'muted' }, name);
  const link = functionButton(name, located, () => showFunction(name, located));
  const { language, file } = located;
  if (!language) return link;
  return h(
    'span',
    { class: 'located' },
    swatch(language),
    link,
    file && h('span', { class: 'muted', title: printable(file) }, ` ${shortPath(file)}`),
  );
}

/**
 * @param {string} text
 * @param {'good' | 'bad' | 'warning' | 'cool' | 'plain'} tone
 */
function badge(text, tone) {
  return h('span', { class: `badge ${tone}` }, text);
}
