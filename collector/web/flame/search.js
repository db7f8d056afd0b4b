// Finds the nodes of a flame graph that match a pattern. The SVG export includes this file.

// These bits say how a node relates to the search, as in the array `match` of the flame report.
const MATCHES_BENEATH = 1;
const MATCHES_ITSELF = 2;
const MATCHES_IN_CUT = 4;

// A match that the user goes to fills at least this part of the graph's width.
const LEAST_MATCH_WIDTH = 0.02;

/**
 * Returns the bits of each node, and throws an error if the pattern is malformed. Like Focus, a
 * search sees only functions, and neither the root nor a marker such as [truncated].
 * @param {FlameTree} tree
 * @param {string} pattern
 */
function searchFlame(tree, pattern) {
  const isMatch = patternMatcher(pattern);
  const frameMatches = tree.data.frames.map((frame) => isFunction(frame) && isMatch(frame.name));
  const matches = new Uint8Array(tree.length);
  for (let node = tree.length - 1; node > 0; node--) {
    if (frameMatches[tree.data.frame[node]]) matches[node] |= MATCHES_ITSELF;
    if (matches[node]) matches[tree.parent[node]] |= MATCHES_BENEATH;
  }
  return matches;
}

/**
 * Returns the weight of the stacks that match, as far as the tree has their nodes.
 * @param {FlameTree} tree
 * @param {Uint8Array} matches
 * @param {number[]} weights
 */
function matchedWeight(tree, matches, weights = tree.data.weight) {
  return tree
    .topmost((node) => Boolean(matches[node] & MATCHES_ITSELF))
    .reduce((sum, node) => sum + weights[node], 0);
}

/**
 * Steps through the matches in a subtree, the widest first. After them come the nodes beneath which
 * the server has cut matches.
 */
class MatchCycle {
  /**
   * @param {FlameTree} tree
   * @param {number[]} size
   * @param {Uint8Array} matches
   * @param {number} root
   */
  constructor(tree, size, matches, root) {
    this.tree = tree;
    this.size = size;
    this.root = root;
    const subtree = Array.from({ length: tree.end[root] - root }, (_, index) => root + index);
    const withBit = (/** @type {number} */ bit) =>
      subtree.filter((node) => matches[node] & bit).sort((a, b) => size[b] - size[a]);
    this.matching = withBit(MATCHES_ITSELF);
    this.cut = withBit(MATCHES_IN_CUT).filter((node) => node !== root);
    this.length = this.matching.length + this.cut.length;
    this.index = -1;
  }

  /**
   * Moves on, and returns the next node and the ancestor to zoom to so that it can be seen.
   * @param {number} step 1 or -1.
   */
  advance(step) {
    const { size } = this;
    this.index = (Math.max(this.index + step, -1) + this.length) % this.length;
    const isCut = this.index >= this.matching.length;
    const node = isCut ? this.cut[this.index - this.matching.length] : this.matching[this.index];
    let zoom = node;
    while (!isCut && zoom !== this.root) {
      if (size[node] < LEAST_MATCH_WIDTH * size[this.tree.parent[zoom]]) break;
      zoom = this.tree.parent[zoom];
    }
    return { node, zoom, isCut };
  }

  get position() {
    return `${this.index + 1} of ${this.matching.length}${this.cut.length ? '+' : ''}`;
  }
}
