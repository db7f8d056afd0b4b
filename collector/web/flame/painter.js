const LEAST_MATCH_BAR_PX = 4;

/** Draws the visible boxes of a flame graph. Each repaint creates a new painter. */
class FlamePainter {
  /**
   * @param {HTMLCanvasElement} canvas
   * @param {FlameTree} tree
   * @param {Scheme} scheme
   * @param {Uint8Array | null} matches The result of searchFlame(), or null without a search.
   */
  constructor(canvas, tree, scheme, matches) {
    this.context = resetCanvas(canvas);
    this.height = canvas.clientHeight;
    this.tree = tree;
    this.scheme = scheme;
    this.matches = matches;
    this.colors = Object.fromEntries(
      [
        'all',
        'user',
        'inlined',
        'kernel',
        'jit',
        ...Object.keys(LANGUAGE_TITLES),
        'grew',
        'shrank',
        'match',
        'stitched',
        'text',
        'surface',
      ].map((name) => [name, themeColor(name)]),
    );
    this.hatching = hatchPattern(this.context, themeColor('incomplete'));
    this.context.font = `11.5px ${themeColor('mono')}`;
    this.characterPx = this.context.measureText('m').width;
  }

  /**
   * @param {Box[][]} rows
   * @param {number} zoomedDepth
   * @param {number} scrollTop
   */
  paint(rows, zoomedDepth, scrollTop) {
    const first = Math.max(0, Math.floor(scrollTop / FLAME_ROW_PX) - 1);
    this.context.translate(0, -Math.round(scrollTop));
    for (const row of rows.slice(first, first + Math.ceil(this.height / FLAME_ROW_PX) + 2)) {
      for (const box of row) {
        this.box(box, box.depth < zoomedDepth);
        if (box.depth >= zoomedDepth) this.narrowCallees(box);
      }
    }
  }

  /**
   * @param {Box} box
   * @param {boolean} isAncestor
   */
  box({ node, depth, left, width }, isAncestor) {
    const { context, colors, tree } = this;
    const { name, kind, language } = tree.frame(node);
    const [top, height] = [depth * FLAME_ROW_PX, FLAME_ROW_PX - 1];
    const x = Math.round(left);
    const inner = Math.max(1, Math.round(left + width) - x - 1);
    const isMatch = Boolean((this.matches?.[node] ?? 0) & MATCHES_ITSELF);
    const isFaded = !isMatch && (isAncestor || this.matches?.[node] === 0);
    const [color, strength] = this.scheme.color(node);

    context.globalAlpha = isMatch ? 1 : strength * (isFaded ? 0.4 : 1);
    context.fillStyle = isMatch ? colors.match : (colors[color] ?? colors.all);
    context.fillRect(x, top, inner, height);
    if (kind === 'incomplete') {
      context.globalAlpha = 1;
      context.fillStyle = this.hatching;
      context.fillRect(x, top, inner, height);
    }
    const stitched = tree.data.stitched[node] / tree.data.weight[node];
    if (stitched) {
      context.globalAlpha = 1;
      context.fillStyle = colors.stitched;
      const stitchedPx = Math.max(1, inner * stitched);
      for (let at = 0; at < stitchedPx; at += 7) {
        context.fillRect(x + at, top + height - 2, Math.min(4, stitchedPx - at), 2);
      }
    }

    const room = Math.floor((inner - 7) / this.characterPx);
    if (room < 3) return;
    context.fillStyle = colors.text;
    context.globalAlpha = isFaded ? 0.7 : 1;
    context.fillText(
      abbreviated(name, room, Boolean(language)),
      x + 4,
      top + height / 2 + 0.5,
      inner - 6,
    );
  }

  /**
   * Draws a low bar for the callees that are too narrow for a box. Without it, their time would
   * look like the parent's self time. A bar that holds a match has the colour of matches.
   * @param {Box} box
   */
  narrowCallees({ node, depth, left, width, calleesWidth = 0 }) {
    const { context, scheme, tree } = this;
    const scale = width / (scheme.size[node] || 1);
    const [start, end] = [left + calleesWidth, left + scheme.calledSize(node) * scale];
    const { matches } = this;
    const hidesMatch =
      matches?.[node] &&
      (matches[node] & MATCHES_IN_CUT ||
        tree
          .children(node)
          .some((child) => matches[child] && scheme.size[child] * scale < NARROWEST_BOX_PX));
    if (!hidesMatch && end - start < NARROWEST_BOX_PX) return;
    const barPx = hidesMatch
      ? Math.max(end - start, Math.min(width, LEAST_MATCH_BAR_PX))
      : end - start;
    context.globalAlpha = hidesMatch ? 1 : 0.55;
    context.fillStyle = hidesMatch ? this.colors.match : this.colors.all;
    const x = Math.min(start, left + width - barPx);
    context.fillRect(x, (depth + 1) * FLAME_ROW_PX, barPx, FLAME_ROW_PX / 2);
  }
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {string} color
 */
function hatchPattern(context, color) {
  const tile = h('canvas', { width: 8, height: 8 });
  const pen = /** @type {CanvasRenderingContext2D} */ (tile.getContext('2d'));
  pen.strokeStyle = color;
  pen.lineWidth = 2;
  pen.stroke(new Path2D('M-2 2 2-2M0 8 8 0M6 10 10 6'));
  return context.createPattern(tile, 'repeat') ?? color;
}
