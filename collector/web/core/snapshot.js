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
        return linesOf(lines, name);
      case 'callers':
        return neighboursOf(flame, name, '[root]');
      case 'callees':
        return neighboursOf(inverted, name, '[self]');
      default:
        return this.answers[report];
    }
  }
}

/**
 * @param {Answer} lines
 * @param {string} name
 * @returns {Answer}
 */
function linesOf({ summary, body }, name) {
  const rows = body.filter((/** @type {Row} */ row) => row.function === name);
  const reason =
    !rows.length && summary.omitted_rows ? 'This file has only the hottest lines.' : null;
  return { summary: { ...summary, why_empty: reason }, body: rows };
}

/**
 * The parents of a function's topmost nodes. As on the server, those are the callers of its
 * outermost calls or, in an inverted tree, the callees of its innermost.
 * @param {Answer} flame
 * @param {string} name
 * @param {string} rootName
 * @returns {Answer}
 */
function neighboursOf({ summary, body }, name, rootName) {
  const tree = new FlameTree(body);
  const nodes = tree.topmost((node) => node > 0 && tree.frame(node).name === name);
  /** @type {Map<string, number>} */
  const weights = new Map();
  for (const node of nodes) {
    const parent = tree.parent[node];
    const neighbour = parent ? tree.frame(parent).name : rootName;
    weights.set(neighbour, (weights.get(neighbour) ?? 0) + tree.data.weight[node]);
  }
  const total = tree.weightOf(nodes);
  const rows = [...weights].map(([neighbour, weight]) => ({
    function: neighbour,
    weight,
    share: (100 * weight) / total,
    cores: weight / 1e9 / summary.seconds,
  }));
  return { summary, body: rows.sort((a, b) => b.weight - a.weight) };
}
