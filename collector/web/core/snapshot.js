// Answers from the reports that an exported file carries, in place of a server.

/** @implements {Source} */
class Snapshot {
  /** @param {Record<string, Answer>} answers */
  constructor(answers) {
    this.isLive = false;
    this.generation = 0;
    this.answers = answers;
  }

  /**
   * @param {string} report
   * @param {URLSearchParams} parameters
   * @returns {Promise<Answer>}
   */
  async ask(report, parameters) {
    const name = parameters.get('function') ?? '';
    const { flame, flame_inverted: inverted, lines } = this.answers;
    switch (report) {
      case 'flame':
        return parameters.has('invert') ? inverted : flame;
      case 'lines':
        return {
          summary: { ...lines.summary, omitted_rows: 0 },
          body: lines.body.filter((/** @type {Row} */ row) => row.function === name),
        };
      case 'callers':
      case 'callees':
        return {
          summary: flame.summary,
          body: neighbourRows(new FlameTree(flame.body), name, report, flame.summary),
        };
      default:
        return this.answers[report];
    }
  }
}

/**
 * The rows of `callers` or `callees`. As there, recursion counts a sample once a row.
 * @param {FlameTree} tree
 * @param {string} name
 * @param {'callers' | 'callees'} report
 * @param {Summary} summary
 */
function neighbourRows(tree, name, report, summary) {
  const { weight, self } = tree.data;
  /** @type {Map<string, {weight: number, countedUntil: number}>} */
  const neighbours = new Map();
  /** @type {(neighbour: string, node: number, amount: number, until: number) => void} */
  const add = (neighbour, node, amount, until) => {
    const sum = neighbours.get(neighbour) ?? { weight: 0, countedUntil: 0 };
    if (node < sum.countedUntil || !amount) return;
    neighbours.set(neighbour, { weight: sum.weight + amount, countedUntil: until });
  };

  for (let node = 1; node < tree.length; node++) {
    const parent = tree.parent[node];
    const isCalled = tree.frame(node).name === name;
    if (report === 'callers') {
      if (isCalled)
        add(parent ? tree.frame(parent).name : '[root]', node, weight[node], tree.end[node]);
      continue;
    }
    if (isCalled) add('[self]', node, self[node], 0);
    if (parent && tree.frame(parent).name === name) {
      add(tree.frame(node).name, node, weight[node], tree.end[node]);
    }
  }

  const total = tree.sumWhere((node) => node > 0 && tree.frame(node).name === name);
  return [...neighbours]
    .map(([neighbour, sum]) => ({
      function: neighbour,
      weight: sum.weight,
      share: (100 * sum.weight) / total,
      cores: sum.weight / 1e9 / summary.seconds,
    }))
    .sort((a, b) => b.weight - a.weight);
}
