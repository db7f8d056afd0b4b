// An index over the `flame` report. A node is identified by its position in preorder. Its subtree
// is therefore the range from the node up to end[node], and can be skipped in one step. The SVG
// export includes this file.

/**
 * @typedef {{name: string, module: string | null, kind: string, inlined: boolean,
 *   language?: string, file?: string, has_other_modules?: boolean}} Frame
 * @typedef {{frames: Frame[], frame: number[], depth: number[], count: number[], weight: number[],
 *   self: number[], stitched: number[], base_count?: number[], base_weight?: number[],
 *   base_self?: number[], match?: number[],
 *   base_seconds?: number, weight_error?: number[], base_weight_error?: number[],
 *   variance_per_weight?: number, base_variance_per_weight?: number}} FlameData
 * @typedef {{zoom: string[], namesake: string | null}} NodeAddress
 */

/** @param {Frame} frame */
function isFunction({ kind }) {
  return kind !== 'all' && kind !== 'incomplete';
}

class FlameTree {
  /** @param {FlameData} data */
  constructor(data) {
    this.data = data;
    this.length = data.frame.length;
    this.parent = new Int32Array(this.length);
    this.end = new Int32Array(this.length);
    /** @type {number[]} The latest node at each depth. */
    const latest = [];
    data.depth.forEach((depth, node) => {
      this.parent[node] = depth ? latest[depth - 1] : -1;
      latest[depth] = node;
    });
    for (let node = this.length - 1; node >= 0; node--) {
      this.end[node] = this.end[node] || node + 1;
      if (node) this.end[this.parent[node]] = this.end[this.parent[node]] || this.end[node];
    }
  }

  /** @param {number} node */
  frame(node) {
    return this.data.frames[this.data.frame[node]];
  }

  /** @param {number} node */
  children(node) {
    const children = [];
    for (let child = node + 1; child < this.end[node]; child = this.end[child])
      children.push(child);
    return children;
  }

  /**
   * Returns the path from the root to this node, without the root itself.
   * @param {number} node
   */
  pathTo(node) {
    const nodes = [];
    for (let at = node; at > 0; at = this.parent[at]) nodes.push(at);
    return nodes.reverse();
  }

  /**
   * Returns the nodes whose path has these names, the heaviest first. There can be several, because
   * functions in different modules or files can share a name.
   * @param {string[]} names
   */
  find(names) {
    const found = names.reduce(
      (nodes, name) =>
        nodes
          .flatMap((node) => this.children(node))
          .filter((child) => this.frame(child).name === name),
      [0],
    );
    return found.sort((a, b) => this.data.weight[b] - this.data.weight[a]);
  }

  /**
   * Returns what finds a node again in another graph of the same samples: the names on its path,
   * and a hash that tells it from other nodes with those names.
   * @param {number} node
   * @returns {NodeAddress}
   */
  addressOf(node) {
    const frames = this.pathTo(node).map((each) => this.frame(each));
    const places = frames.map(({ kind, module, language, file }) => [kind, module, language, file]);
    let hash = 0;
    for (const character of String(places)) hash = (hash * 31 + character.charCodeAt(0)) >>> 0;
    return { zoom: frames.map(({ name }) => name), namesake: hash.toString(36) };
  }

  /**
   * Returns the node at an address, or without `namesake` the heaviest with those names.
   * @param {NodeAddress} address
   * @returns {number | undefined}
   */
  nodeAt({ zoom, namesake }) {
    return this.find(zoom).find((node) => !namesake || this.addressOf(node).namesake === namesake);
  }

  /**
   * Returns the wanted nodes that have no wanted ancestor, so that no stack is counted twice.
   * @param {(node: number) => boolean} isWanted
   */
  topmost(isWanted) {
    const nodes = [];
    for (let node = 0; node < this.length; node++) {
      if (!isWanted(node)) continue;
      nodes.push(node);
      node = this.end[node] - 1;
    }
    return nodes;
  }

  /** @param {number[]} nodes */
  weightOf(nodes) {
    return nodes.reduce((sum, node) => sum + this.data.weight[node], 0);
  }

  /**
   * Returns whether the server left out any descendants of this node.
   * @param {number} node
   */
  isCut(node) {
    /** @type {(weight?: number[], self?: number[]) => boolean} */
    const lacksWeight = (weight, self) => {
      if (!weight || !self) return false;
      let left = weight[node];
      for (let at = node; at < this.end[node]; at++) left -= self[at];
      // Allow a small error, because sums beyond 2^53 are rounded.
      return left > (weight[node] > Number.MAX_SAFE_INTEGER ? weight[node] * 1e-9 : 0);
    };
    const { data } = this;
    return lacksWeight(data.weight, data.self) || lacksWeight(data.base_weight, data.base_self);
  }
}
