// Turns names, numbers and times into text.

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
 * Empties template argument lists: "map<int, long>::find" becomes "map<>::find".
 * @param {string} name
 */
function withoutTemplates(name) {
  if (!name.includes('::')) return name;
  let [kept, from, depth] = ['', 0, 0];
  for (const { 0: mark, index = 0 } of name.matchAll(/->|[<>]/g)) {
    if (depth) {
      depth += Number(mark === '<') - Number(mark === '>');
      if (!depth) from = index;
    } else if (mark === '<' && /\w(?<!operator)$/.test(name.slice(Math.max(0, index - 8), index))) {
      kept += name.slice(from, index + 1);
      [from, depth] = [index + 1, 1];
    }
  }
  return kept + name.slice(from);
}

/**
 * Shortens a function name to `room` characters. It drops the template arguments first, then the
 * outer scopes, and only then cuts the end, because the end is what distinguishes C++ functions.
 * @param {string} name
 * @param {number} room
 * @param {boolean} hasLanguage A runtime's scopes also end in `.`, `#` or `\`.
 */
function abbreviated(name, room, hasLanguage) {
  let text = printable(name.length > room ? withoutTemplates(name) : name);
  if (text.length <= room) return text;
  const scopes = text.split(hasLanguage ? /(?<=::|[.#\\])/ : /(?<=::)/);
  text = scopes.pop() ?? '';
  if (text.length > room) return `${text.slice(0, room - 1)}…`;
  if (text.length === room) return text;
  for (const scope of scopes.reverse()) {
    if (scope.length + text.length >= room) break;
    text = scope + text;
  }
  return `…${text}`;
}

const COUNT_FORMAT = new Intl.NumberFormat('en-US', { maximumFractionDigits: 0 });

/** @param {number} count */
function formatCount(count) {
  return COUNT_FORMAT.format(count);
}

/**
 * @param {number} count
 * @param {string} noun
 */
function plural(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 ? '' : 's'}`;
}

/** @param {number} percent */
function formatPercent(percent) {
  return percent && Math.abs(percent) < 0.05 ? '<0.1%' : `${percent.toFixed(1)}%`;
}

/**
 * Returns the text that follows an estimated percentage. It is empty for an exact one.
 * @param {number | undefined} percent The error, in percentage points.
 */
function formatError(percent) {
  return percent ? ` ±${(Math.ceil(percent * 10) / 10).toFixed(1)}` : '';
}

/** @param {number} cores */
function formatCores(cores) {
  if (cores && cores < 0.0005) return '<0.001';
  return cores >= 100 ? formatCount(cores) : cores.toFixed(cores >= 10 ? 1 : 3);
}

/**
 * Wraps a formatting function so that its result starts with + or −.
 * @param {(value: number) => string} format
 * @returns {(value: number) => string}
 */
function signed(format) {
  return (value) => ['−', '', '+'][Math.sign(value) + 1] + format(Math.abs(value));
}

/** @param {number} seconds */
function formatDuration(seconds) {
  if (seconds < 120) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

/**
 * Formats a time in the local zone, as in 2031-05-04 13:02:01.
 * @param {number} time Unix seconds.
 */
function formatTime(time) {
  const shifted = new Date((time + utcOffset(time)) * 1000);
  if (Number.isNaN(shifted.getTime())) return String(time);
  return shifted.toISOString().slice(0, 19).replace('T', ' ');
}

/**
 * Returns how many seconds the local zone is ahead of UTC at this time.
 * @param {number} time
 */
function utcOffset(time) {
  return -60 * new Date(time * 1000).getTimezoneOffset();
}

/**
 * @param {number} start
 * @param {number} end
 */
function formatRange(start, end) {
  const [from, to] = [formatTime(start), formatTime(end)];
  return `${from} – ${from.slice(0, 10) === to.slice(0, 10) ? to.slice(11) : to}`;
}

/**
 * Returns the unit for an event's seconds per second. That is cores on the CPU, and waiting threads
 * off the CPU.
 * @param {Summary} summary
 */
function rateUnit(summary) {
  return summary.rate_unit ?? '';
}

/**
 * Formats a weight with its unit, as in "1.250 cores" or "3,000 page-faults".
 * @param {number} weight
 * @param {Summary} summary
 * @param {number} seconds
 */
function formatWeight(weight, summary, seconds = summary.seconds) {
  if (!summary.is_clock) return `${formatCount(weight)} ${summary.event}`;
  return `${formatCores(seconds ? weight / 1e9 / seconds : 0)} ${rateUnit(summary)}`;
}

/** @param {Summary} summary */
function formatSummary(summary) {
  const { event, count, weight, start, end } = summary;
  const samples = `${plural(count, 'sample')} of ${event}`;
  return [formatRange(start, end), samples, formatWeight(weight, summary)].join(' · ');
}
