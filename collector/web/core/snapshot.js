// The source for an exported file. It serves queries from the reports embedded in the page.

/** @implements {Source} */
class Snapshot {
  /** @param {Record<string, ReportResult>} reports */
  constructor(reports) {
    this.isLive = false;
    this.generation = 0;
    this.reports = reports;
  }

  /**
   * @param {string} report
   * @param {URLSearchParams} parameters
   * @returns {Promise<ReportResult>}
   */
  async query(report, parameters) {
    const name = parameters.get('function') ?? '';
    const { flame, flame_inverted: inverted, lines } = this.reports;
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
        return this.reports[report];
    }
  }
}

/**
 * @param {ReportResult} lines
 * @param {string} name
 * @returns {ReportResult}
 */
function linesOf({ summary, body }, name) {
  const rows = body.filter((/** @type {Row} */ row) => row.function === name);
  const reason =
    !rows.length && summary.omitted_rows ? 'This file has only the hottest lines.' : null;
  return { summary: { ...summary, why_empty: reason }, body: rows };
}

/**
 * Computes a function's callers from the flame graph, or its callees from the inverted one. Both
 * are the parents of the function's topmost nodes. As on the server, a recursive function therefore
 * gets the callers of its outermost call, and the callees of its innermost.
 * @param {ReportResult} flame
 * @param {string} name
 * @param {string} rootName
 * @returns {ReportResult}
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
