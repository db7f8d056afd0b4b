// What the page knows about the languages of frames, and about where a function is.

/** @typedef {{module?: string | null, language?: string | null, file?: string | null}} Located */

/** @type {Record<string, string>} Each language also has a theme colour of its name. */
const LANGUAGE_TITLES = {
  python: 'Python',
  ruby: 'Ruby',
  php: 'PHP',
  java: 'Java',
  javascript: 'JavaScript',
};

/** @type {Set<string>} The languages of all reports so far. It only grows, so controls stay put. */
const seenLanguages = new Set();

/** @param {Summary} summary */
function noteLanguages({ languages = [] }) {
  if (languages.every((language) => seenLanguages.has(language))) return;
  for (const language of languages) seenLanguages.add(language);
  dispatchEvent(new Event('newlanguage'));
}

/**
 * Returns the value of the parameter `in` that tells this function from others of its name.
 * @param {Located} located
 */
function placeOf({ module, file, language }) {
  if (language) return file || language;
  return module || (seenLanguages.size ? 'native' : null);
}

/**
 * Returns whether the parameter `in` selects this function, by the same rule as the server's.
 * @param {Located} located
 * @param {string | null} place
 */
function isInPlace({ module, language, file }, place) {
  if (!place || place === (language ?? 'native') || place === module) return true;
  // A row of `lines` has its module only if that is needed to tell functions apart.
  if (!language) return module === undefined;
  return Boolean(file && `/${file}`.endsWith(`/${place}`));
}

/**
 * Returns the last part of a path, with its directory if the part alone says little.
 * @param {string} path
 */
function shortPath(path) {
  const parts = path.split('/');
  return parts.slice(/^(__\w+__|index)\./.test(parts[parts.length - 1]) ? -2 : -1).join('/');
}

/** @param {string} color The name of a theme colour. */
function swatch(color) {
  const element = h('i', { class: `swatch ${color}` });
  element.style.setProperty('--swatch', `var(--${color})`);
  return element;
}
