const FLAME_ROW_PX = 20;
const NARROWEST_BOX_PX = 1;

/**
 * @typedef {{node: number, depth: number, left: number, width: number, calleesWidth?: number}} Box
 *   calleesWidth is the total width of its children's boxes.
 */

/**
 * Returns the boxes of a flame graph as one row for each depth, from left to right. A node that is
 * too narrow to see is skipped with its whole subtree, so the cost of drawing depends on the size
 * of the screen and not of the tree.
 * @param {FlameTree} tree
 * @param {number[]} size
 * @param {number} zoomed The node that fills the width.
 * @param {number} fullWidth
 */
function layOutFlame(tree, size, zoomed, fullWidth) {
  /** @type {Box[][]} */
  const rows = [0, ...tree.pathTo(zoomed)].map((node, depth) => [
    { node, depth, left: 0, width: fullWidth },
  ]);
  const scale = fullWidth / (size[zoomed] || 1);
  for (;;) {
    const row = [];
    for (const parent of rows[rows.length - 1]) {
      let left = parent.left;
      for (const node of tree.children(parent.node)) {
        const width = size[node] * scale;
        if (width < NARROWEST_BOX_PX) continue;
        row.push({ node, depth: rows.length, left, width });
        left += width;
      }
      parent.calleesWidth = left - parent.left;
    }
    if (!row.length) return rows;
    rows.push(row);
  }
}

/**
 * @param {Box[] | undefined} row
 * @param {number} x
 */
function boxAt(row, x) {
  return row?.find((box) => x >= box.left && x < box.left + box.width);
}
