// A scheme decides the widths, colours and tooltip text of a flame graph's nodes.

/**
 * @typedef {object} Scheme
 * @property {number[]} size Each node's width is proportional to its entry here.
 * @property {(node: number) => number} calledSize How much of a node's size is in its callees.
 * @property {(node: number) => [string, number]} color A theme colour, and its opacity.
 * @property {(node: number) => string[][]} facts Pairs of a term and its value.
 * @property {string[][]} legend Pairs of a theme colour and its meaning.
 */

/** @type {Record<string, string>} */
const ENDING_MEANINGS = {
  truncated: 'the stack was deeper than the part that was copied',
  no_binary: 'a binary that unwinding needs is missing',
  no_unwind_info: 'a frame has no unwinding information',
  other_stack: 'the callers are on another stack',
  scrubbed: 'unwinding needed data that stays on the host',
  bad_data: 'the stack or its unwinding information is damaged',
};

const UNWIND_LEGEND = [
  ['incomplete', 'truncated'],
  ['stitched', 'stitched'],
];

// The server's errors are this many standard errors.
const Z_FOR_95_PERCENT = 1.96;

/**
 * Returns the scheme for a single profile, which colours each frame by its language or its kind.
 * @param {FlameTree} tree
 * @param {Summary} summary
 * @param {boolean} isInverted
 * @returns {Scheme}
 */
function profileScheme(tree, summary, isInverted) {
  const { frames, frame, depth, weight, self, count, weight_error: errors } = tree.data;
  /** @type {[string, number][]} */
  const colors = frames.map(({ name, kind, inlined, language }) => [
    language ?? (inlined && kind === 'user' ? 'inlined' : kind),
    inlined && kind !== 'user' ? 0.45 : shadeOf(name),
  ]);
  /** @param {number} amount */
  const cost = (amount, error = 0) =>
    formatCost(amount, error, summary.weight, summary, summary.seconds);
  /**
   * An inverted graph's first row has the leaves, whose whole weight is their own. The rows below
   * are their callers, and the graph does not know their self cost.
   * @param {number} node
   */
  const selfFacts = (node) => {
    if (!isInverted) return [['Self', cost(self[node])]];
    return depth[node] === 1 ? [['Self', cost(weight[node], errors?.[node])]] : [];
  };
  return {
    size: weight,
    calledSize: (node) => weight[node] - self[node],
    color: (node) => colors[frame[node]],
    facts: (node) => [
      ['Total', cost(weight[node], errors?.[node])],
      ...selfFacts(node),
      ['Samples', formatCount(count[node])],
    ],
    legend: [
      ...Object.entries(LANGUAGE_TITLES).filter(([name]) =>
        frames.some(({ language }) => language === name),
      ),
      ['user', 'user'],
      ['inlined', 'inlined'],
      ['kernel', 'kernel'],
      ['jit', 'JIT'],
      ...UNWIND_LEGEND,
    ],
  };
}

/**
 * @type {(weight: number, error: number, whole: number, summary: Summary, seconds: number) =>
 *   string}
 */
function formatCost(weight, error, whole, summary, seconds) {
  const percent =
    formatPercent((100 * weight) / (whole || 1)) + formatError((100 * error) / (whole || 1));
  return `${percent} · ${formatWeight(weight, summary, seconds)}`;
}

/**
 * Returns an opacity derived from the name. Neighbouring frames then usually differ, and a function
 * looks the same everywhere.
 * @param {string} name
 */
function shadeOf(name) {
  let hash = 0;
  for (let i = 0; i < name.length; i++) hash = (hash * 31 + name.charCodeAt(i)) % 1009;
  return 0.72 + 0.07 * (hash % 5);
}

/**
 * Returns the scheme for a comparison, which colours each frame by how much it changed. A width is
 * the sum of both sides, so that code which has disappeared is still visible.
 * @param {FlameTree} tree
 * @param {FlameSummary} summary
 * @param {string | null} rank `share`, `cores` for all hosts together, or else each host's cost.
 * @returns {Scheme}
 */
function changeScheme(tree, summary, rank) {
  const { weight, count, base_weight: baseWeight = [], base_count: baseCount = [] } = tree.data;
  const { self, base_self: baseSelf = [] } = tree.data;
  const [baseHosts, hosts] = [summary.base_hosts, summary.to_hosts].map((side) =>
    side && rank !== 'cores' ? side.mean : 1,
  );
  const baseSeconds = (tree.data.base_seconds ?? 0) * baseHosts;
  const toSeconds = summary.seconds * hosts;
  const perHost = summary.is_clock && Math.max(baseHosts, hosts) > 1 ? '/host' : '';
  const { weight_error: errors, base_weight_error: baseErrors } = tree.data;
  // As in the table, a share is of all selected samples, before Focus and Ignore.
  const [baseWhole, whole] = [summary.base_weight ?? 0, summary.weight];
  const baseUnit = (rank === 'share' ? baseWhole : baseSeconds) || 1;
  const unit = (rank === 'share' ? whole : toSeconds) || 1;
  const before = baseWeight.map((each) => each / baseUnit);
  const after = weight.map((each) => each / unit);

  /**
   * Returns the variance that thinning adds to a node's change. Thinning may have dropped the
   * weight that the lower side lacks, which then has no error of its own.
   * @param {number} node
   */
  const thinningVariance = (node) => {
    const { variance_per_weight: toRate = 0, base_variance_per_weight: baseRate = 0 } = tree.data;
    const growth = after[node] - before[node];
    const squares =
      ((errors?.[node] ?? 0) / unit) ** 2 + ((baseErrors?.[node] ?? 0) / baseUnit) ** 2;
    const lacking = growth > 0 ? (growth * baseRate) / baseUnit : (-growth * toRate) / unit;
    return squares / Z_FOR_95_PERCENT ** 2 + lacking;
  };
  /** Returns whether a node's change is within two standard errors of sampling noise. */
  const isNoise = (/** @type {number} */ node) =>
    (after[node] - before[node]) ** 2 <=
    4 *
      (before[node] ** 2 / (baseCount[node] || 1) +
        after[node] ** 2 / (count[node] || 1) +
        thinningVariance(node));
  /** @type {(amount: number, all: number, seconds: number, error?: number) => string} */
  const cost = (amount, all, seconds, error = 0) =>
    formatCost(amount, error, all, summary, seconds) + perHost;
  /** @param {number} node */
  const change = (node) =>
    before[node] ? signed(formatPercent)(100 * (after[node] / before[node] - 1)) : 'new';

  return {
    size: after.map((each, node) => each + before[node]),
    calledSize: (node) =>
      after[node] + before[node] - self[node] / unit - baseSelf[node] / baseUnit,
    color(node) {
      if (isNoise(node)) return ['all', 1];
      const relative = (after[node] - before[node]) / Math.max(after[node], before[node]);
      return [relative > 0 ? 'grew' : 'shrank', 0.25 + 0.75 * Math.abs(relative)];
    },
    facts: (node) => [
      ['Base', cost(baseWeight[node], baseWhole, baseSeconds, baseErrors?.[node])],
      ['To', cost(weight[node], whole, toSeconds, errors?.[node])],
      ['Change', change(node) + (isNoise(node) ? ', within sampling noise' : '')],
      // Counts of events depend on each side's time and hosts, so the change is that of their rates.
      ...(summary.is_clock || rank === 'share'
        ? []
        : [
            [
              rank === 'cores' ? 'Events/s' : 'Events/s/host',
              `${formatCores(before[node])} → ${formatCores(after[node])}`,
            ],
          ]),
    ],
    legend: [['grew', 'grew'], ['shrank', 'shrank'], ['all', 'within noise'], ...UNWIND_LEGEND],
  };
}

/**
 * Returns the [term, value] pairs that the tooltip and the readout show for a node.
 * @param {FlameTree} tree
 * @param {Scheme} scheme
 * @param {number} node
 */
function nodeFacts(tree, scheme, node) {
  const { name, module, kind, inlined, language, file, has_other_modules } = tree.frame(node);
  const facts = scheme.facts(node);
  if (kind === 'incomplete') {
    facts.push([
      'Callers unknown',
      ENDING_MEANINGS[name.slice(1, -1)] ?? 'unwinding stopped early',
    ]);
  } else if (node) {
    const parts = [
      kind === 'runtime' ? file : file || (has_other_modules ? `${module} and others` : module),
      language && (LANGUAGE_TITLES[language] ?? language),
      kind === 'jit' ? 'JIT' : kind !== 'runtime' && kind,
      inlined && 'inlined',
    ];
    facts.push(['Frame', parts.filter(Boolean).join(' · ')]);
  }
  const stitched = tree.data.stitched[node] / tree.data.weight[node];
  if (stitched) {
    facts.push([
      'Stitched',
      `${formatPercent(100 * stitched)} has outer frames from an earlier sample`,
    ]);
  }
  return facts;
}
