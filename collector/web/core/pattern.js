// Patterns for names, with the meaning that Focus and Ignore have on the server: a name matches if
// it contains the text, or matches it as a POSIX extended regular expression. The rules are those
// of profile/pattern.c and profile/pattern_syntax.c. The SVG export includes this file.

const WORD_MEMBERS = '\\p{Alphabetic}\\p{Nd}_';
const WORD = `[${WORD_MEMBERS}]`;

/** @type {Record<string, string>} */
const POSIX_CLASSES = {
  alnum: '\\p{Alphabetic}\\p{Nd}',
  alpha: '\\p{Alphabetic}',
  blank: '\\t\\p{Zs}',
  cntrl: '\\p{Cc}',
  digit: '0-9',
  graph: '\\p{L}\\p{M}\\p{N}\\p{P}\\p{S}',
  lower: '\\p{Lowercase}',
  print: '\\P{Cc}',
  punct: '\\p{P}\\p{S}',
  space: '\\s',
  upper: '\\p{Uppercase}',
  xdigit: '0-9A-Fa-f',
};

/** @type {Record<string, string>} */
const POSIX_ANCHORS = {
  '^': '^',
  '\\`': '^',
  $: '$',
  "\\'": '$',
  '\\<': `(?<!${WORD})(?=${WORD})`,
  '\\>': `(?<=${WORD})(?!${WORD})`,
  '\\b': `(?:(?<!${WORD})(?=${WORD})|(?<=${WORD})(?!${WORD}))`,
  '\\B': `(?:(?<=${WORD})(?=${WORD})|(?<!${WORD})(?!${WORD}))`,
};

/** @type {Record<string, string>} */
const POSIX_SETS = {
  '.': '[^]',
  '\\w': WORD,
  '\\W': `[^${WORD_MEMBERS}]`,
  '\\s': '\\s',
  '\\S': '\\S',
  '\\d': '[0-9d]',
  '\\D': '[^0-9]',
};

// A token is a set in brackets, an interval, an escape or one character.
const POSIX_TOKENS =
  /\[(?:\^|(?!\^))(?:\[([:.=])[^]+?\1\]|[^])(?:\[([:.=])[^]+?\2\]|[^\]])*\]|\{(?:\d+|\d*,\d*)\}|\\?[^]/gu;
// These pieces of function names are taken literally if the text is otherwise malformed.
const NAME_PIECES = /\\[^]|\[\]|\(\*|\(anonymous|operator[([]|\[go\.shape|\{(?![\d,])/g;

/** @param {string} character */
function literalSource(character) {
  return `\\u{${character.codePointAt(0)?.toString(16)}}`;
}

/** @param {string} token A set with its brackets. */
function setSource(token) {
  const negation = token[1] === '^' ? '^' : '';
  const members = token.slice(1 + negation.length, -1).match(/\[([:.=])[^]+?\1\]|[^]/gu) ?? [];
  const sources = members.map((member, at) => {
    if (member === '-' && at && at < members.length - 1) return '-';
    if (member === '[' && /^[:.=]$/.test(members[at + 1])) throw new Error('a [ is not closed');
    if (!/^\[./.test(member)) return literalSource(member);
    const inner = member.slice(2, -2);
    if (member[1] !== ':' && [...inner].length === 1) return literalSource(inner);
    if (member[1] === ':' && Object.keys(POSIX_CLASSES).includes(inner))
      return POSIX_CLASSES[inner];
    throw new Error('it has an unknown character class');
  });
  return `[${negation}${sources.join('')}]`;
}

/** @param {string} token Anything that can be repeated, except a group. */
function atomSource(token) {
  if (token === '[') throw new Error('a [ is not closed');
  if (token === '{') throw new Error('a { does not start {N}, {N,}, {,M} or {N,M}');
  if (token === '\\') throw new Error('it ends with a backslash');
  if (token[0] === '[') return setSource(token);
  if (/^\\[1-9]$/.test(token)) return token;
  return POSIX_SETS[token] ?? literalSource(token.replace(/^\\/, ''));
}

/**
 * Translates a POSIX extended regular expression, and throws an error if it is malformed.
 * @param {string} text
 */
function posixExpression(text) {
  let source = '';
  /** @type {number[]} Where each open group starts in `source`. */
  const groups = [];
  let atomStart = -1;
  for (const token of text.match(POSIX_TOKENS) ?? []) {
    if (/^([*+?]|\{.+)$/.test(token)) {
      if (atomStart < 0) throw new Error('a repetition has nothing to repeat');
      const repetition = token.replace('{,', '{0,');
      source = `${source.slice(0, atomStart)}(?:${source.slice(atomStart)})${repetition}`;
    } else if (token === ')' && groups.length) {
      atomStart = groups.pop() ?? -1;
      source += token;
    } else if (token === '(' || token === '|' || token in POSIX_ANCHORS) {
      if (token === '(') groups.push(source.length);
      atomStart = -1;
      source += POSIX_ANCHORS[token] ?? token;
    } else {
      atomStart = source.length;
      source += atomSource(token);
    }
  }
  if (groups.length) throw new Error('a ( is not closed');
  try {
    return new RegExp(source, 'u');
  } catch {
    throw new Error('a range, an interval or a back reference is wrong');
  }
}

/**
 * Returns a test for names. It throws an error with the cause if the pattern is malformed.
 * @param {string} pattern
 * @returns {(name: string) => boolean}
 */
function patternMatcher(pattern) {
  /** @type {RegExp} */
  let expression;
  try {
    expression = posixExpression(pattern);
  } catch {
    expression = posixExpression(
      pattern.replace(NAME_PIECES, (piece) =>
        piece[0] === '\\' ? piece : piece.replace(/[([{*]/g, '\\$&'),
      ),
    );
  }
  return (name) => name.includes(pattern) || expression.test(name);
}

/**
 * Returns why a pattern cannot be used, or '' if it can.
 * @param {string} pattern
 */
function patternProblem(pattern) {
  try {
    patternMatcher(pattern);
    return '';
  } catch (error) {
    return `Not a regular expression: ${/** @type {Error} */ (error).message}`;
  }
}
