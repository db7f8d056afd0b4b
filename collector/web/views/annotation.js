// A longer listing of instructions shows only those near a cost or on the chosen line.
const MAX_WHOLE_LISTING = 3000;
const NEARBY_INSTRUCTIONS = 6;
const TAB_WIDTH = 8;

/** Shows a function's source beside its instructions. Choosing a line marks it in both. */
class Annotation {
  /** @param {Source} source */
  constructor(source) {
    this.builds = h('select', {
      name: 'build',
      'aria-label': 'Build',
      hidden: true,
      onchange: () => navigate({ build: this.builds.value }),
    });
    this.lines = new Listing(source, 'source', 'Source', (row) => this.choose(row), this.builds);
    this.code = new Listing(source, 'instructions', 'Instructions', (row) => this.choose(row));
    this.query = '';
    this.build = '';
    /** @type {Row | null} */
    this.chosen = null;
    this.toggle = button('Source', () =>
      navigate({ annotate: currentState().has('annotate') ? null : '1', build: null }),
    );
    this.toggle.hidden = !source.isLive;
    this.element = h(
      'div',
      { class: 'annotation', hidden: true },
      this.lines.panel.element,
      this.code.panel.element,
    );
  }

  /** @param {URLSearchParams} state */
  update(state) {
    const name = state.get('function');
    const isOpen = Boolean(name) && state.has('annotate') && !this.toggle.hidden;
    this.element.hidden = !isOpen;
    this.toggle.setAttribute('aria-pressed', `${isOpen}`);
    if (!isOpen) return;
    const parameters = reportParameters(state, { function: name, in: state.get('in') });
    if (this.query !== String(parameters)) {
      this.query = String(parameters);
      this.chosen = null;
      this.lines.rows = this.code.rows = [];
    }
    this.lines.panel.load('annotate', parameters, ({ body }) => {
      this.lines.rows = body;
      this.draw();
    });
    this.code.panel.load('annotate', withChanges(parameters, { asm: '1' }), (result) => {
      this.code.rows = result.body;
      const reasons = result.summary.notes?.filter((note) => note.includes('no instruction')) ?? [];
      fill(this.code.panel.notes, ...reasons.map((note) => h('p', {}, note)));
      this.draw();
    });
    if (this.build !== this.chosenBuild()) this.draw();
  }

  chosenBuild() {
    const wanted = currentState().get('build');
    const { rows } = this.lines.rows.length ? this.lines : this.code;
    const row = rows.find((each) => buildOf(each) === wanted) ?? rows[0];
    return row ? buildOf(row) : '';
  }

  draw() {
    const build = this.chosenBuild();
    if (this.build !== build) this.chosen = null;
    this.build = build;
    const builds = [...new Set(this.lines.rows.map(buildOf))];
    this.builds.hidden = builds.length < 2;
    setOptions(
      this.builds,
      builds.map((each) => [each]),
      build,
    );
    this.lines.draw(build, this.chosen, sourceRows);
    this.code.draw(build, this.chosen, instructionRows);
  }

  /** @param {Row} row */
  choose(row) {
    this.chosen = row;
    if (this.code.rows.length > MAX_WHOLE_LISTING)
      this.code.draw(this.build, this.chosen, instructionRows);
    this.lines.mark(row);
    this.code.mark(row);
  }
}

/**
 * @typedef {object} ListingRow
 * @property {Row} [row] Without it, the text is a heading.
 * @property {string} [place] The line's number, or the instruction's address.
 * @property {Child[]} text
 * @property {string} [kind]
 */

/** One of the two panels of an annotation. */
class Listing {
  /**
   * @param {Source} source
   * @param {string} id
   * @param {string} title
   * @param {(row: Row) => void} choose
   * @param {Child[]} tools
   */
  constructor(source, id, title, choose, ...tools) {
    this.panel = new Panel(source, id, title, ...tools);
    this.placeTitle = id === 'source' ? 'Line' : 'Address';
    this.choose = choose;
    /** @type {Row[]} */
    this.rows = [];
    /** @type {Map<HTMLElement, Row>} */
    this.shown = new Map();
    this.subject = '';
    this.scroller = h('div', { class: 'table listing', tabindex: 0, 'aria-label': title });
    this.panel.content.append(this.scroller);
    this.panel.content.before(this.panel.notes); // They say why source or instructions are absent.
  }

  /**
   * @param {string} build
   * @param {Row | null} chosen
   * @param {(rows: Row[], chosen: Row | null) => ListingRow[]} layOut
   */
  draw(build, chosen, layOut) {
    const rows = this.rows.filter((row) => buildOf(row) === build);
    const most = rows.reduce((weight, row) => Math.max(weight, row.total_weight), 1);
    const body = h('tbody');
    this.shown.clear();
    for (const item of layOut(rows, chosen)) body.append(this.createRow(item, most));
    const headings = [
      ...['Self', 'Total', this.placeTitle].map((title) => h('th', { class: 'number' }, title)),
      h('th', { 'aria-label': 'Code' }),
    ];
    const { scrollTop } = this.scroller;
    fill(this.scroller, h('table', {}, h('thead', {}, h('tr', {}, ...headings)), body));
    this.scroller.scrollTop = scrollTop;
    if (chosen) this.mark(chosen);

    const subject = rows.length ? `${build} ${currentState().get('function')}` : '';
    if (subject && subject !== this.subject) this.reveal([...this.shown.keys()]);
    this.subject = subject || this.subject;
  }

  /**
   * @param {ListingRow} item
   * @param {number} most The weight that gets the strongest colour.
   */
  createRow({ row, place, text, kind }, most) {
    const code = h('td', { class: 'code' }, ...text);
    if (!row) return h('tr', { class: 'remark' }, h('td', { colspan: 3 }), code);
    const costs = ['self', 'total'].map((cost) => {
      const count = row[`${cost}_count`];
      const cell = h(
        'td',
        { class: 'number cost', title: count > 0 && plural(count, 'sample') },
        count > 0 &&
          formatPercent(row[`${cost}_percent`]) + formatError(row[`${cost}_percent_error`]),
      );
      cell.style.setProperty('--heat', `${(45 * row[`${cost}_weight`]) / most}%`);
      return cell;
    });
    // Only the rows with a cost are stops for the Tab key.
    const link = h(
      'button',
      { type: 'button', class: 'link', tabindex: row.total_count ? 0 : -1 },
      place,
    );
    const element = h(
      'tr',
      { class: kind, onclick: () => this.choose(row) },
      ...costs,
      h('td', { class: 'number' }, link),
      code,
    );
    this.shown.set(element, row);
    return element;
  }

  /** @param {Row} chosen */
  mark(chosen) {
    const marked = [];
    for (const [element, row] of this.shown) {
      const isMarked = isOnLine(row, chosen);
      element.setAttribute('aria-current', `${isMarked}`);
      if (isMarked) marked.push(element);
    }
    if (!this.rows.includes(chosen)) this.reveal(marked);
  }

  /**
   * Scrolls the costliest of these rows into view, without moving the page.
   * @param {HTMLElement[]} elements
   */
  reveal(elements) {
    if (!elements.length) return;
    /** @type {(element: HTMLElement) => number} */
    const weight = (element) => this.shown.get(element)?.total_weight;
    const { offsetTop } = elements.reduce((a, b) => (weight(b) > weight(a) ? b : a));
    const { scrollTop, clientHeight } = this.scroller;
    const margin = clientHeight / 8;
    if (offsetTop < scrollTop + margin || offsetTop > scrollTop + clientHeight - margin)
      this.scroller.scrollTop = offsetTop - clientHeight / 2;
  }
}

/** @param {Row} row */
function buildOf(row) {
  return row.build_id ? `${row.module} ${row.build_id.slice(0, 12)}` : row.module;
}

/**
 * Returns whether a row belongs to the chosen line. Inlined code belongs to the line that calls it.
 * @param {Row} row
 * @param {Row} chosen
 */
function isOnLine(row, chosen) {
  if (row.file !== chosen.file || row.line !== chosen.line) return false;
  if (!chosen.inlined || (!row.inlined && 'instructions' in row)) return true;
  return ['inlined', 'inlined_file', 'inlined_line'].every((key) => row[key] === chosen[key]);
}

/** @param {string | null} source */
function withoutTabs(source) {
  return (source ?? '')
    .split('\t')
    .reduce((text, part) => text + ' '.repeat(TAB_WIDTH - (text.length % TAB_WIDTH)) + part);
}

/**
 * @param {string | null} file
 * @param {number | null} line
 * @param {string | null} source
 */
function describeLine(file, line, source) {
  const place = file ? `${file.split('/').pop()}${line ? `:${line}` : ''}` : '(no line)';
  return `${place}  ${withoutTabs(source).trim()}`;
}

/** @param {Row} row */
function describeInlined(row) {
  const line = describeLine(row.inlined_file, row.inlined_line, row.inlined_source);
  const calls = withEmptyLists(row.inlined, '<').split(' > ');
  const name = `${calls.length > 1 ? '… ' : ''}${calls[calls.length - 1]}`;
  return [h('span', { class: 'callee', title: calls.join(' › ') }, `inlined ${name}`), `  ${line}`];
}

/** @param {Row[]} rows */
function sourceRows(rows) {
  return rows.flatMap((row, index) => {
    const previous = rows[index - 1];
    /** @type {ListingRow[]} */
    const items = [];
    if (row.file !== previous?.file) items.push({ text: [row.file ?? '(no file)'] });
    else if (row.source !== null && row.line > previous.line + 1) items.push({ text: ['⋯'] });
    const place = `${row.line ?? '?'}`;
    const size = row.instructions > 0 && plural(row.instructions, 'instruction');
    if (row.inlined) items.push({ row, place: '↳', text: describeInlined(row), kind: 'inlined' });
    else if (row.source === null) items.push({ row, place, text: [size], kind: 'sourceless' });
    else items.push({ row, place, text: [withoutTabs(row.source)] });
    return items;
  });
}

/**
 * @param {Row[]} rows
 * @param {Row | null} chosen
 */
function instructionRows(rows, chosen) {
  /** @type {(row: Row) => boolean} */
  const matters = (row) => row.total_count > 0 || (chosen !== null && isOnLine(row, chosen));
  /** @type {ListingRow[]} */
  const items = [];
  /** @type {Row} */
  let previous = { symbol: currentState().get('function') };
  let skipped = 0;
  const endGap = () => {
    if (skipped) items.push({ text: [`⋯ ${plural(skipped, 'instruction')} without samples`] });
    skipped = 0;
  };
  rows.forEach((row, index) => {
    const from = Math.max(0, index - NEARBY_INSTRUCTIONS);
    const nearby = rows.slice(from, index + NEARBY_INSTRUCTIONS + 1);
    if (rows.length > MAX_WHOLE_LISTING && !nearby.some(matters)) {
      skipped++;
      return;
    }
    endGap();
    if (row.symbol && row.symbol !== previous.symbol) items.push({ text: [`in ${row.symbol}:`] });
    /** @type {(...keys: string[]) => boolean} */
    const differs = (...keys) => keys.some((key) => row[key] !== previous[key]);
    const isNewLine = differs('file', 'line') || (previous.inlined && !row.inlined);
    if (isNewLine && row.file) items.push({ text: [describeLine(row.file, row.line, row.source)] });
    if (row.inlined && (isNewLine || differs('inlined', 'inlined_file', 'inlined_line')))
      items.push({ text: describeInlined(row) });
    const place = row.address ?? (row.offset ? `+${row.offset}` : '–');
    items.push({ row, place, text: [row.instruction], kind: row.inlined ? 'inlined' : '' });
    previous = row;
  });
  endGap();
  return items;
}
