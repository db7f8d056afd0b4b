// The source for an exported file. It serves queries from the reports embedded in the page.

/** @implements {Source} */
class ExportedFile {
  /**
   * @param {Record<string, any>} reports The results by name. `runtime` and `native`, if present,
   *   each hold those for that choice of frames. `selection` has the export's filters as text,
   *   and `is_inverted` says which way its flame graph opens.
   */
  constructor(reports) {
    this.isLive = false;
    this.generation = 0;
    this.reports = reports;
    this.offersFrames = 'runtime' in reports;
  }

  /** Returns the line that says which samples the file holds. */
  describeSelection() {
    return h('p', { class: 'selection' }, 'Selected with ', h('code', {}, this.reports.selection));
  }

  /**
   * @param {string} report
   * @param {URLSearchParams} parameters
   * @returns {Promise<ReportResult>}
   */
  async query(report, parameters) {
    const name = parameters.get('function') ?? '';
    const place = parameters.get('in');
    /** @type {(name: string, located: Located) => boolean} */
    const isWanted = (other, located) => other === name && isInPlace(located, place);
    const reports = { ...this.reports, ...this.reports[parameters.get('frames') ?? ''] };
    const { flame, flame_inverted: inverted, lines } = reports;
    switch (report) {
      case 'flame':
        return parameters.has('invert') ? inverted : flame;
      case 'lines':
        return linesOf(lines, isWanted);
      case 'callers':
        return neighboursOf(flame, isWanted, '[root]');
      case 'callees':
        return neighboursOf(inverted, isWanted, '[self]');
      default:
        return reports[report];
    }
  }
}

/**
 * @param {ReportResult} lines
 * @param {(name: string, located: Located) => boolean} isWanted
 * @returns {ReportResult}
 */
function linesOf({ summary, body }, isWanted) {
  const rows = body.filter((/** @type {Row} */ row) => isWanted(row.function, row));
  const reason =
    !rows.length && summary.omitted_rows ? 'This file has only the hottest lines.' : null;
  return { summary: { ...summary, why_empty: reason }, body: rows };
}

/**
 * Computes a function's callers from the flame graph, or its callees from the inverted one. Both
 * are the parents of the function's topmost nodes. As on the server, a recursive function therefore
 * gets the callers of its outermost call, and the callees of its innermost.
 * @param {ReportResult} flame
 * @param {(name: string, located: Located) => boolean} isWanted
 * @param {string} rootName
 * @returns {ReportResult}
 */
function neighboursOf({ summary, body }, isWanted, rootName) {
  const tree = new FlameTree(body);
  const nodes = tree.topmost(
    (node) => node > 0 && isWanted(tree.frame(node).name, tree.frame(node)),
  );
  /** @type {Map<string, Row>} */
  const neighbours = new Map();
  for (const node of nodes) {
    const parent = tree.parent[node];
    const { name, module, language, file } = tree.frame(parent);
    const key = parent ? JSON.stringify([name, module, language, file]) : '';
    const row = neighbours.get(key) ?? {
      function: parent ? name : rootName,
      module,
      language,
      file,
      weight: 0,
    };
    row.weight += tree.data.weight[node];
    neighbours.set(key, row);
  }
  const total = tree.weightOf(nodes);
  /** @type {Row[]} */
  const rows = [...neighbours.values()].map((row) => ({
    ...row,
    share: (100 * row.weight) / total,
    cores: row.weight / 1e9 / summary.seconds,
  }));
  return { summary, body: rows.sort((a, b) => b.weight - a.weight) };
}
