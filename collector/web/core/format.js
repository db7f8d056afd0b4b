// Turns numbers and times into text.

const COUNT_FORMAT = new Intl.NumberFormat('en-US', { maximumFractionDigits: 0 });

/** @param {number} count */
function formatCount(count) {
  return COUNT_FORMAT.format(Math.abs(count) < 0.5 ? 0 : count);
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
  if (cores && Math.abs(cores) < 0.0005) return '<0.001';
  return cores >= 100 ? formatCount(cores) : cores.toFixed(cores >= 10 ? 1 : 3);
}

/**
 * Wraps a formatting function so that its result starts with + or −, unless it reads as zero
 * or as "<0.001".
 * @param {(value: number) => string} format
 * @returns {(value: number) => string}
 */
function signed(format) {
  return (value) => {
    const text = format(Math.abs(value));
    return /^[^<]*[1-9]/.test(text) ? (value < 0 ? '−' : '+') + text : text;
  };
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
