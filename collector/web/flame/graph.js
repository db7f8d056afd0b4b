/**
 * @typedef {{tree: FlameTree, scheme: Scheme, zoomed: number, matches: Uint8Array | null}}
 *   FlameScene
 */

// About this many characters of a name fit in the line below the graph.
const READOUT_NAME_LENGTH = 80;

/**
 * The interactive flame graph, which handles the pointer and the keyboard. A deep stack can exceed
 * the maximum height of a canvas, so the canvas covers only the visible part and stays in place
 * while a taller spacer scrolls. The keyboard cursor is a separate element, so moving it needs no
 * repaint.
 */
class FlameGraph {
  /**
   * @param {(tree: FlameTree, node: number) => void} onZoom
   * @param {(step: number) => void} onNextMatch
   */
  constructor(onZoom, onNextMatch) {
    this.onZoom = onZoom;
    this.onNextMatch = onNextMatch;
    /** @type {FlameScene | null} */
    this.shown = null;
    this.view = '';
    /** @type {Box[][]} */
    this.rows = [];
    /** @type {Box | undefined} The box under the keyboard cursor. */
    this.cursor = undefined;

    this.canvas = h('canvas', {
      onpointermove: (event) => this.hover(event),
      onpointerleave: () => {
        this.tooltip.hidden = true;
      },
      onclick: (event) => this.zoom(this.boxUnder(event)?.node),
    });
    this.outline = h('div', { class: 'outline' });
    this.spacer = h('div', { class: 'spacer' }, this.canvas, this.outline);
    this.scroller = h(
      'div',
      {
        class: 'scroller',
        tabindex: 0,
        role: 'application',
        'aria-label':
          'Flame graph. Arrows move, Enter zooms, Escape zooms out, F opens the function.',
        onscroll: () => this.paint(),
        onkeydown: (event) => this.onKey(event),
      },
      this.spacer,
    );
    this.tooltip = h('div', { class: 'tooltip', hidden: true });
    this.readout = h('p', { class: 'readout', 'aria-live': 'polite' });
    this.element = h('div', { class: 'flame' }, this.scroller, this.readout, this.tooltip);
    repaintOnChange(this.scroller, () => this.layOut());
  }

  /**
   * The cursor and the scroll position stay if only the tree is new, as it is after Refresh.
   * @param {FlameScene} shown
   * @param {string} selection Says which samples the tree has, and which way up it is.
   */
  show(shown, selection) {
    const { tree, zoomed } = shown;
    const view = JSON.stringify([selection, tree.addressOf(zoomed)]);
    const hasMoved = view !== this.view;
    const cursor = this.cursor && this.shown?.tree.addressOf(this.cursor.node);
    this.view = view;
    this.shown = shown;
    this.cursor = undefined;
    this.tooltip.hidden = true;
    this.layOut(hasMoved || !cursor ? zoomed : tree.nodeAt(cursor));
    if (hasMoved) this.scroller.scrollTop = (tree.data.depth[zoomed] - 2) * FLAME_ROW_PX;
  }

  /** Scrolls to the widest search match, which may be far below the visible rows. */
  revealMatch() {
    const [widest] = this.rows
      .flat()
      .filter((box) => (this.shown?.matches?.[box.node] ?? 0) & MATCHES_ITSELF)
      .sort((a, b) => b.width - a.width);
    if (widest) this.reveal(widest);
  }

  /**
   * Puts the cursor on a node and scrolls to it, if it has a box.
   * @param {number} node
   */
  select(node) {
    const box = this.boxOf(node);
    this.moveCursor(box);
    if (box) this.reveal(box);
  }

  layOut(cursorNode = this.cursor?.node) {
    if (!this.shown || !this.canvas.clientWidth) return;
    const { tree, scheme, zoomed } = this.shown;
    this.rows = layOutFlame(tree, scheme.size, zoomed, this.canvas.clientWidth);
    this.spacer.style.height = `${(this.rows.length + 1) * FLAME_ROW_PX}px`;
    this.canvas.style.height = `${Math.min(this.scroller.clientHeight, this.spacer.clientHeight)}px`;
    this.moveCursor(this.boxOf(cursorNode ?? zoomed) ?? this.boxOf(zoomed));
    this.paint();
  }

  paint() {
    if (!this.shown) return;
    const { tree, scheme, zoomed, matches } = this.shown;
    new FlamePainter(this.canvas, tree, scheme, matches).paint(
      this.rows,
      tree.data.depth[zoomed],
      this.scroller.scrollTop,
    );
  }

  /** @param {number} node */
  boxOf(node) {
    return this.rows[this.shown?.tree.data.depth[node] ?? -1]?.find((box) => box.node === node);
  }

  /**
   * @param {MouseEvent} event
   * @returns {Box | undefined}
   */
  boxUnder(event) {
    const { left, top } = this.spacer.getBoundingClientRect();
    return boxAt(this.rows[Math.floor((event.clientY - top) / FLAME_ROW_PX)], event.clientX - left);
  }

  /** @param {number | undefined} node */
  zoom(node) {
    if (this.shown && node !== undefined) this.onZoom(this.shown.tree, node);
  }

  /** @param {PointerEvent} event */
  hover(event) {
    const box = this.boxUnder(event);
    const { tooltip, shown } = this;
    tooltip.hidden = !box;
    this.canvas.classList.toggle('on-frame', Boolean(box));
    if (!box || !shown) return;
    fill(
      tooltip,
      h('strong', {}, shown.tree.frame(box.node).name),
      h(
        'dl',
        {},
        ...nodeFacts(shown.tree, shown.scheme, box.node).flatMap(([term, value]) => [
          h('dt', {}, term),
          h('dd', {}, value),
        ]),
      ),
    );
    const { clientWidth, clientHeight } = document.documentElement;
    const fitsBelow = event.clientY + 18 + tooltip.offsetHeight < clientHeight;
    tooltip.style.left = `${clamp(event.clientX + 12, 0, clientWidth - tooltip.offsetWidth - 8)}px`;
    tooltip.style.top = `${event.clientY + (fitsBelow ? 18 : -12 - tooltip.offsetHeight)}px`;
  }

  /** @param {Box | undefined} box */
  moveCursor(box) {
    if (!box || !this.shown) return;
    const { tree, scheme } = this.shown;
    this.cursor = box;
    Object.assign(this.outline.style, {
      left: `${box.left}px`,
      top: `${box.depth * FLAME_ROW_PX}px`,
      width: `${box.width}px`,
      height: `${FLAME_ROW_PX}px`,
    });
    const frame = tree.frame(box.node);
    const located = frame.has_other_modules ? { ...frame, module: null } : frame;
    fill(
      this.readout,
      isFunction(frame)
        ? functionButton(
            frame.name,
            frame,
            () => showFunction(frame.name, located),
            READOUT_NAME_LENGTH,
          )
        : h('strong', {}, frame.name),
      ...nodeFacts(tree, scheme, box.node).map(([term, value]) =>
        h('span', {}, ' ', h('i', {}, term), ` ${value}`),
      ),
    );
  }

  /** @param {Box} box */
  reveal(box) {
    const { scroller } = this;
    const top = box.depth * FLAME_ROW_PX;
    scroller.scrollTop = clamp(
      scroller.scrollTop,
      top + 6 * FLAME_ROW_PX - scroller.clientHeight,
      top - 2 * FLAME_ROW_PX,
    );
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    const { shown, cursor } = this;
    if (!shown || !cursor || event.altKey || event.ctrlKey || event.metaKey) return;
    const { tree } = shown;
    const row = this.rows[cursor.depth];
    const widestCallee = () =>
      (this.rows[cursor.depth + 1] ?? [])
        .filter((box) => tree.parent[box.node] === cursor.node)
        .sort((a, b) => b.width - a.width)[0];
    const action = {
      ArrowLeft: () => this.moveCursor(row[row.indexOf(cursor) - 1]),
      ArrowRight: () => this.moveCursor(row[row.indexOf(cursor) + 1]),
      ArrowUp: () => this.moveCursor(this.boxOf(tree.parent[cursor.node])),
      ArrowDown: () => this.moveCursor(widestCallee()),
      Enter: () => this.zoom(cursor.node),
      Backspace: () => this.zoom(Math.max(0, tree.parent[shown.zoomed])),
      Escape: () => this.zoom(0),
      n: () => this.onNextMatch(event.shiftKey ? -1 : 1),
      f: () => this.readout.querySelector('button')?.click(),
    }[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!action) return;
    event.preventDefault();
    action();
    this.reveal(this.cursor ?? cursor);
  }
}
