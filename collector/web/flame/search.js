const MATCHES_BENEATH = 1;
const MATCHES_ITSELF = 2;

/**
 * Returns one value for each node: MATCHES_ITSELF if its name matches, MATCHES_BENEATH if only a
 * descendant's does, and otherwise 0.
 * @param {FlameTree} tree
 * @param {string} pattern
 */
function searchFlame(tree, pattern) {
  const isMatch = nameMatcher(pattern);
  const frameMatches = tree.data.frames.map((frame) => isMatch(frame.name));
  const matches = new Uint8Array(tree.length);
  for (let node = tree.length - 1; node > 0; node--) {
    if (frameMatches[tree.data.frame[node]]) matches[node] = MATCHES_ITSELF;
    if (matches[node]) matches[tree.parent[node]] = MATCHES_BENEATH;
  }
  return matches;
}

/**
 * @param {FlameTree} tree
 * @param {Uint8Array} matches
 * @param {Summary} summary
 */
function describeMatches(tree, matches, summary) {
  const isCut = tree.isCut(0);
  if (!matches[0]) return isCut ? 'No match among the heaviest frames' : 'No match';
  const weight = tree.weightOf(tree.topmost((node) => matches[node] === MATCHES_ITSELF));
  const share = formatPercent((100 * weight) / (summary.weight || 1));
  return `${isCut ? 'At least ' : ''}${share} matches`;
}
