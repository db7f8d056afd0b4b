// All view state is kept in the URL's fragment, under the parameter names that the HTTP API uses.
// Controls change the state with navigate(), and the views are drawn from it.

/** @typedef {Record<string, string | string[] | null>} Changes An empty value removes the name. */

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
  'frames',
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

/** @type {{control: Element, url: string} | null} The gesture that made the latest step. */
let gesture = null;

/**
 * Changes the state, as one step that Back undoes.
 * @param {Changes} changes
 * @param {Element | null} control Successive changes from one control, such as the keystrokes in a
 *   field, are a gesture. They share one step, until endGesture or any other change.
 */
function navigate(changes, control = null) {
  const state = currentState();
  const changed = withChanges(state, changes);
  const sorted = (/** @type {URLSearchParams} */ parameters) => {
    const copy = new URLSearchParams(parameters);
    copy.sort();
    return String(copy);
  };
  if (sorted(changed) === sorted(state)) return;
  if (gesture?.control === control && gesture.url === location.href)
    location.replace(`#${changed}`);
  else location.hash = `#${changed}`;
  gesture = control && { control, url: location.href };
}

function endGesture() {
  gesture = null;
}

/**
 * Returns the parameters for a report, which are the filters in `state` plus those in `own`.
 * @param {URLSearchParams} state
 * @param {Changes} own
 */
function reportParameters(state, own = {}) {
  const filters = [...state].filter(([name]) => FILTER_NAMES.includes(name));
  return withChanges(new URLSearchParams(filters), own);
}

/**
 * Creates a search field that keeps its text in the URL.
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
    oninput: () => navigate({ [name]: input.value }, input),
    onblur: endGesture,
  });
  return input;
}

/**
 * Reads a setting from the browser's storage, after writing it if a value is given. If the browser
 * forbids storage, the setting is simply not saved.
 * @param {'localStorage' | 'sessionStorage'} storage
 * @param {string} name
 * @param {string} [value]
 */
function storedSetting(storage, name, value) {
  try {
    if (value !== undefined) window[storage].setItem(`farstack-${name}`, value);
    return window[storage].getItem(`farstack-${name}`) ?? '';
  } catch {
    return value ?? '';
  }
}
