// Zoom and search for the flame graph that svg.c draws. generate.cmake lists the web page's scripts
// that are embedded with this one.

const SVG_CELL_WIDTH = 6.7;
const SVG_ROW_HEIGHT = 18;
const SVG_TEXT_INSET = 3;
const SVG_MIN_LABEL_CELLS = 3;
// A zoom adds the frames that svg.c left out once they are this many pixels wide.
const SVG_MIN_ADDED_WIDTH = 0.5;

/**
 * @typedef {object} SvgFrame
 * @property {Element} element
 * @property {number[]} parts The widths of its rectangles as parts of its own. The second rectangle
 *     is the stitched part.
 * @property {string | null} label The text that svg.c wrote, or null if a zoom added the frame.
 */

/** @type {(parent: Element, tag: string, attributes: object, text?: string) => Element} */
function addSvgElement(parent, tag, attributes, text = '') {
  const element = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  element.textContent = text;
  return parent.appendChild(element);
}

/** Reads the tree and the totals that svg.c put in the metadata. */
function readSvgMetadata() {
  const texts = (/** @type {string} */ tag) =>
    Array.from(document.querySelectorAll(`metadata ${tag}`), (element) => element.textContent);
  const numbers = JSON.parse(`[${texts('nodes')}]`);
  const [frame, depth, count, weight] = [0, 1, 2, 3].map((column) =>
    Array.from({ length: numbers.length / 4 }, (_, node) => numbers[4 * node + column]),
  );
  const frames = JSON.parse(`[${texts('function')}]`);
  const tree = new FlameTree({ frames, frame, depth, count, weight, self: [], stitched: [] });
  return { tree, totals: JSON.parse(`${texts('totals')}`) };
}

/**
 * Returns the label for a frame. A character of three or more bytes may be twice as wide.
 * @param {Frame} frame
 * @param {number} width
 */
function svgLabel({ name, language }, width) {
  const cells = Math.floor((width - 2 * SVG_TEXT_INSET) / SVG_CELL_WIDTH);
  for (let room = cells; room >= SVG_MIN_LABEL_CELLS; room--) {
    const label = abbreviated(name, room, Boolean(language));
    if (label.replace(/(?!…)[\u0800-\uffff]/g, '..').length <= cells) return label;
  }
  return '';
}

class SvgFlameGraph {
  constructor() {
    const { tree, totals } = readSvgMetadata();
    this.tree = tree;
    this.totals = totals;
    this.size = tree.data.weight[0] ? tree.data.weight : tree.data.count;
    this.group = /** @type {Element} */ (document.getElementById('frames'));
    /** @type {Map<number, SvgFrame>} */
    this.frames = new Map();
    for (const element of this.group.children) {
      const widths = Array.from(element.querySelectorAll('rect'), (rect) =>
        Number(rect.getAttribute('width')),
      );
      this.frames.set(Number(element.getAttribute('data-node')), {
        element,
        parts: widths.map((width) => width / widths[0]),
        label: element.lastElementChild?.textContent ?? '',
      });
    }
    const rootBox = this.group.querySelector('rect');
    this.left = Number(rootBox?.getAttribute('x'));
    this.top = Number(rootBox?.getAttribute('y'));
    this.width = Number(rootBox?.getAttribute('width'));
    this.height = Number(document.documentElement.getAttribute('height'));
    this.zoomed = 0;
    this.pattern = '';
    this.matches = new Uint8Array(tree.length);
    /** @type {MatchCycle | null} */
    this.cycle = null;
    this.currentMatch = -1;

    this.searchButton = this.addButton('search', 28, () => this.promptForSearch());
    this.nextButton = this.addButton('next', 48, () => this.goToMatch(1));
    this.resetButton = this.addButton('reset', 66, () => this.zoom(0));
    this.searchButton.textContent = 'Search (/)';
    this.group.addEventListener('click', ({ target }) => {
      const element = /** @type {Element} */ (target).closest('.frame');
      if (element) this.zoom(Number(element.getAttribute('data-node')));
    });
    document.addEventListener('keydown', (event) => this.onKey(event));
  }

  /** @type {(id: string, y: number, action: () => void) => Element} */
  addButton(id, y, action) {
    const attributes = { id, class: 'button', x: this.left + this.width, y, 'text-anchor': 'end' };
    const element = addSvgElement(document.documentElement, 'text', attributes);
    element.addEventListener('click', action);
    return element;
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const action = {
      '/': () => this.promptForSearch(),
      n: () => this.goToMatch(1),
      N: () => this.goToMatch(-1),
      Escape: () => {
        this.zoom(0);
        this.search('');
      },
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  /** @param {number} weight */
  percentOf(weight) {
    const percent = (100 * weight) / (this.totals.weight || 1);
    return percent && percent < 0.005 ? '<0.01%' : `${percent.toFixed(2)}%`;
  }

  /**
   * Creates the element of a frame that svg.c did not draw.
   * @param {number} node
   */
  addFrame(node) {
    const { name, kind, language, inlined, file, module } = this.tree.frame(node);
    const { depth, count, weight } = this.tree.data;
    const paint = language ?? (inlined ? 'inlined' : kind);
    const y = this.top + depth[node] * SVG_ROW_HEIGHT;
    const samples = `${count[node]} sample${count[node] === 1 ? '' : 's'}`;
    const lines = [`${name} (${samples}, ${this.percentOf(weight[node])})`];
    if (kind !== 'incomplete') lines.push(`${inlined ? 'inlined in' : 'in'} ${file || module}`);

    const element = addSvgElement(this.group, 'g', { class: `frame ${paint}`, 'data-node': node });
    const color = document.getElementById(`paint-${paint}`)?.getAttribute('fill');
    addSvgElement(element, 'title', {}, lines.map(printable).join('\n'));
    addSvgElement(element, 'rect', { y, height: SVG_ROW_HEIGHT - 1, rx: 2, fill: color });
    addSvgElement(element, 'text', { y: y + SVG_ROW_HEIGHT - 6, stroke: 'none' });
    const frame = { element, parts: [1], label: null };
    this.frames.set(node, frame);

    this.height = Math.max(this.height, y + 2 * SVG_ROW_HEIGHT);
    const root = document.documentElement;
    root.setAttribute('height', `${this.height}`);
    root.setAttribute('viewBox', `0 0 ${root.getAttribute('width')} ${this.height}`);
    return frame;
  }

  /** @type {(node: number, x: number, width: number) => void} */
  place(node, x, width) {
    const { element, parts, label } = this.frames.get(node) ?? this.addFrame(node);
    element.removeAttribute('display');
    element.classList.toggle('above', node < this.zoomed);
    element.querySelectorAll('rect').forEach((rect, index) => {
      rect.setAttribute('x', `${x}`);
      rect.setAttribute('width', `${width * parts[index]}`);
    });
    const text = /** @type {Element} */ (element.lastElementChild);
    text.setAttribute('x', `${x + SVG_TEXT_INSET}`);
    text.textContent = (this.zoomed ? null : label) ?? svgLabel(this.tree.frame(node), width);
  }

  /** @param {number} target */
  zoom(target) {
    const { tree, size } = this;
    this.zoomed = target;
    this.cycle = null;
    for (const { element } of this.frames.values()) element.setAttribute('display', 'none');
    for (const node of [0, ...tree.pathTo(target)]) this.place(node, this.left, this.width);
    /** @type {number[]} For each depth, where the next frame starts. */
    const nextX = [];
    nextX[tree.data.depth[target] + 1] = this.left;
    for (let node = target + 1; node < tree.end[target]; ) {
      const depth = tree.data.depth[node];
      const width = (this.width * size[node]) / (size[target] || 1);
      const isShown =
        width >= SVG_MIN_ADDED_WIDTH || typeof this.frames.get(node)?.label === 'string';
      if (isShown) this.place(node, nextX[depth], width);
      nextX[depth + 1] = nextX[depth];
      nextX[depth] += width;
      node = isShown ? node + 1 : tree.end[node];
    }
    this.resetButton.textContent = target ? 'Reset zoom (Esc)' : '';
    this.markMatches();
  }

  /** Marks the matches, and outlines each frame that has one beneath it that is too thin to see. */
  markMatches() {
    const { tree, size, matches } = this;
    const leastSize = size[this.zoomed] / this.width;
    const hidesMatch = (/** @type {number} */ child) => matches[child] && size[child] < leastSize;
    for (const [node, { element }] of this.frames) {
      const leads = node >= this.zoomed && size[node] >= leastSize;
      element.classList.toggle('match', Boolean(matches[node] & MATCHES_ITSELF));
      element.classList.toggle('leads', leads && tree.children(node).some(hidesMatch));
      element.classList.toggle('current', Boolean(this.cycle) && node === this.currentMatch);
    }
    const position = this.cycle ? `${this.cycle.position}. ` : '';
    this.nextButton.textContent = matches[0] ? `${position}Next match (n)` : '';
  }

  promptForSearch() {
    const pattern = prompt('Highlight the functions that match, as --focus would', this.pattern);
    if (pattern !== null) this.search(pattern);
  }

  /** @param {string} pattern */
  search(pattern) {
    this.pattern = pattern;
    this.cycle = null;
    this.matches = new Uint8Array(this.tree.length);
    let outcome;
    try {
      if (pattern) this.matches = searchFlame(this.tree, pattern);
      const percent = this.percentOf(matchedWeight(this.tree, this.matches));
      outcome = this.totals.is_cut ? `at least ${percent}` : percent;
    } catch (error) {
      outcome = /** @type {Error} */ (error).message;
    }
    const shown = printable(pattern).replace(/^(.{30}).+/u, '$1…');
    this.searchButton.textContent = pattern ? `${shown}: ${outcome}` : 'Search (/)';
    document.documentElement.classList.toggle('searching', pattern !== '');
    this.markMatches();
  }

  /** @param {number} step */
  goToMatch(step) {
    const { tree, size, matches } = this;
    const root = matches[this.zoomed] ? this.zoomed : 0;
    const cycle = this.cycle ?? new MatchCycle(tree, size, matches, root);
    if (!cycle.length) return;
    const { node, zoom } = cycle.advance(step);
    if (zoom !== this.zoomed) this.zoom(zoom);
    this.cycle = cycle;
    this.currentMatch = node;
    this.markMatches();
    this.frames.get(node)?.element.scrollIntoView({ block: 'nearest' });
  }
}
