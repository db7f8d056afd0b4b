// The whole view lives in the URL's fragment, under the names that the HTTP API uses. Controls
// change it with navigate(), and everything is drawn from it.

/** @typedef {Record<string, string | string[] | null>} Changes Empty values remove a name. */

const FILTER_NAMES = [
  'event',
  'host',
  'service',
  'container',
  'comm',
  'thread',
  'pid',
  'state',
  'label',
  'focus',
  'ignore',
  'since',
  'until',
];

function currentState() {
  return new URLSearchParams(location.hash.slice(1));
}

/**
 * @param {URLSearchParams} parameters
 * @param {Changes} changes
 */
function withChanges(parameters, changes) {
  const changed = new URLSearchParams(parameters);
  for (const [name, values] of Object.entries(changes)) {
    changed.delete(name);
    for (const value of values ? [values].flat() : []) changed.append(name, value);
  }
  return changed;
}

/**
 * @param {Changes} changes
 * @param {{replace?: boolean}} options Replacing keeps keystrokes out of the history.
 */
function navigate(changes, { replace = false } = {}) {
  const fragment = `#${withChanges(currentState(), changes)}`;
  if (replace) location.replace(fragment);
  else location.hash = fragment;
}

/**
 * The parameters of a report: the view's filters, and the report's own.
 * @param {URLSearchParams} state
 * @param {Changes} own
 */
function reportParameters(state, own = {}) {
  const filters = [...state].filter(([name]) => FILTER_NAMES.includes(name));
  return withChanges(new URLSearchParams(filters), own);
}

/**
 * A search field whose text is kept in the URL.
 * @param {string} name
 * @param {string} label
 */
function searchField(name, label) {
  const input = h('input', {
    type: 'search',
    name,
    placeholder: label,
    'aria-label': label,
    spellcheck: 'false',
    oninput: () => navigate({ [name]: input.value }, { replace: true }),
  });
  return input;
}

/**
 * Tests names against a regular expression or, as C++ names are full of its syntax, plain text.
 * @param {string} pattern
 * @returns {(name: string) => boolean}
 */
function nameMatcher(pattern) {
  const plain = pattern.toLowerCase();
  /** @param {string} name */
  const contains = (name) => name.toLowerCase().includes(plain);
  try {
    const expression = new RegExp(pattern, 'i');
    return (name) => contains(name) || expression.test(name);
  } catch {
    return contains;
  }
}

/**
 * Reads a setting of this browser, or with a value writes it. Some browsers forbid storage, and
 * there the page merely forgets.
 * @param {'localStorage' | 'sessionStorage'} storage
 * @param {string} name
 * @param {string} [value]
 */
function remembered(storage, name, value) {
  try {
    if (value !== undefined) window[storage].setItem(`farstack-${name}`, value);
    return window[storage].getItem(`farstack-${name}`) ?? '';
  } catch {
    return value ?? '';
  }
}
