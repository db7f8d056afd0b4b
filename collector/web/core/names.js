// Shortens function names without cutting off the method, which tells one from another. The rules
// are those of table/short_name.c. The SVG export includes this file.

// The brackets of "->" and of an operator's name open and close nothing. Clang writes operator<
// with arguments as "operator<<int>".
const NAME_TOKENS =
  /->|\boperator(?:<(?=<\w)|<=>|<<=?|>>=?|->\*?|[<>]=?|\(\)|\[\]|[-+*/%^&|~!=,]+| )|::|[^]/gu;

/**
 * Replaces control and text-direction characters with escapes, because they could hide or reorder
 * the text around them.
 * @param {string} text
 */
function printable(text) {
  return text.replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, (character) => {
    const code = character.charCodeAt(0);
    return code < 0x100 ? `\\x${code.toString(16).padStart(2, '0')}` : `\\u${code.toString(16)}`;
  });
}

/**
 * Returns the index of the bracket that closes the one at `open`, or -1. Within other brackets,
 * < and > are not counted, because they may compare.
 * @param {string[]} tokens
 * @param {number} open
 */
function closingBracket(tokens, open) {
  let [angles, others] = [0, 0];
  for (let at = open; at < tokens.length; at++) {
    const token = tokens[at];
    if ('([{'.includes(token)) others++;
    else if (')]}'.includes(token)) others--;
    else if (!others) angles += Number(token === '<') - Number(token === '>');
    if (!angles && !others) return at;
  }
  return -1;
}

/**
 * Returns whether a bracket opens arguments or parameters. In "<T as Trait>::f", "a::<impl T>::f",
 * "(anonymous namespace)::f" and "pkg.(*T).f" it opens a scope instead.
 * @param {string[]} tokens
 * @param {number} at
 */
function opensList(tokens, at) {
  const before = tokens[at - 1] ?? '';
  if (/^operator\S/.test(before === ' ' ? (tokens[at - 2] ?? '') : before)) return true;
  if (tokens[at] === '<' && before === '::') return tokens.slice(at, at + 6).join('') !== '<impl ';
  // A tag may come between, as in "f[abi:cxx11]<int>".
  return /[\w\]]$/.test(before) || (tokens[at] === '(' && before === '>');
}

/**
 * Empties the lists that begin with one of the brackets: "map<int>::find" becomes "map<>::find".
 * @param {string} name
 * @param {string} brackets
 */
function withEmptyLists(name, brackets) {
  const tokens = name.match(NAME_TOKENS) ?? [];
  let kept = '';
  for (let at = 0; at < tokens.length; at++) {
    kept += tokens[at];
    if (!brackets.includes(tokens[at]) || !opensList(tokens, at)) continue;
    const closing = closingBracket(tokens, at);
    if (closing < 0) return kept + tokens.slice(at + 1).join('');
    at = closing - 1;
  }
  return kept;
}

/**
 * Empties a native name's template arguments if it is longer than `room`, and then its parameters.
 * @param {string} name
 * @param {number} room
 * @param {boolean} hasLanguage
 */
function withShortLists(name, room, hasLanguage) {
  return (hasLanguage ? [] : ['<', '([']).reduce(
    (text, brackets) => (text.length > room ? withEmptyLists(text, brackets) : text),
    name,
  );
}

/**
 * Splits a name into its scopes, each with its separator, and last the method. A native name
 * without "::" may be Go's, but not if it has a space, or is a module with an offset.
 * @param {string} name
 * @param {boolean} hasLanguage A runtime's scopes also end in `.`, `#` or `\`.
 */
function scopesOf(name, hasLanguage) {
  const separators = hasLanguage ? '.#\\' : /::| |\+0x/.test(name) ? '' : './';
  const tokens = name.match(NAME_TOKENS) ?? [];
  const starts = [0];
  // The rest of "operator std::string" is a type.
  for (let at = 0; at < tokens.length - 1 && tokens[at] !== 'operator '; at++) {
    if (/^[<([{]$/.test(tokens[at])) at = closingBracket(tokens, at);
    if (at < 0) break;
    const endsScope = tokens[at] === '::' || separators.includes(tokens[at]);
    if (endsScope && tokens[at + 1] + tokens[at + 2] !== '<>') starts.push(at + 1);
  }
  return starts.map((start, index) => tokens.slice(start, starts[index + 1]).join(''));
}

/**
 * Returns the index of the last scope that is no lambda or closure of C++, Rust or Go.
 * @param {string[]} scopes
 */
function lastNamedScope(scopes) {
  const isAnonymous = (/** @type {number} */ at) => /^(\{|(func|\$_)?\d)/.test(scopes[at]);
  let at = scopes.length - 1;
  if (at && scopes[at].startsWith('operator()') && isAnonymous(at - 1)) at--;
  while (at && isAnonymous(at)) at--;
  return at;
}

/**
 * Shortens a function's name to `room` characters. It loses its template arguments first, then its
 * parameters, then its outer scopes, and only then its end.
 * @param {string} name
 * @param {number} room
 * @param {boolean} hasLanguage
 */
function abbreviated(name, room, hasLanguage) {
  let text = withShortLists(printable(name), room, hasLanguage);
  if (text.length <= room) return text;
  const scopes = scopesOf(text, hasLanguage);
  let first = lastNamedScope(scopes);
  text = scopes.slice(first).join('');
  if (text.length < room) {
    while (first && scopes[first - 1].length + text.length < room) text = scopes[--first] + text;
    return `…${text}`;
  }
  // The function that holds a lambda says more than the lambda's own name.
  if (text.length > room && first + 2 < scopes.length) text = `${scopes[first]}…${scopes.pop()}`;
  return text.length > room ? `${text.slice(0, room - 1).replace(/…$/, '')}…` : text;
}
