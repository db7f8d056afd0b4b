// The client for the HTTP API, which docs/http.md describes.

/**
 * @typedef {Record<string, any>} Row
 * @typedef {{count: number, mean: number, seconds: number, names: string}} SideHosts
 * @typedef {{event: string, is_clock: boolean, count: number, weight: number, seconds: number,
 *   start: number, end: number, omitted_rows?: number, why_empty?: string | null,
 *   rate_unit?: string | null, is_wait?: boolean, base_hosts?: SideHosts, to_hosts?: SideHosts,
 *   keys?: string[],
 *   notes?: string[], languages?: string[], digests?: Record<string, string>}} Summary
 * @typedef {{summary: Summary, body: any}} ReportResult
 */

/**
 * @typedef {object} Source Supplies reports, from the server or from an exported file.
 * @property {boolean} isLive
 * @property {number} generation A new snapshot increments this, so that the panels query again.
 * @property {Snapshots} [snapshots]
 * @property {(report: string, parameters: URLSearchParams, signal?: AbortSignal) =>
 *   Promise<ReportResult>} query
 */

// The server runs only four queries at once for all its users, so one page must not take them all.
const MAX_REQUESTS = 3;
const BUSY_RETRIES = 12;
const BUSY_PAUSE_MS = 150;
// These take no filters, and so no snapshot. They describe the store as it is.
const UNFILTERED_REPORTS = ['snapshot', 'status', 'examples', 'sql'];

/** @implements {Source} */
class Server {
  constructor() {
    this.isLive = true;
    this.generation = 0;
    this.token = storedSetting('sessionStorage', 'token');
    this.tokenDialog = new TokenDialog();
    this.running = 0;
    /** @type {((value: void) => void)[]} */
    this.waiting = [];
    this.snapshots = new Snapshots(
      async () => (await this.query('snapshot', new URLSearchParams())).body,
    );
  }

  /**
   * @param {string} report
   * @param {URLSearchParams} parameters For `sql`, the query is the parameter `sql`.
   * @param {AbortSignal} [signal]
   */
  async query(report, parameters, signal) {
    const { summary, content } = await this.download(report, parameters, signal);
    return {
      summary,
      body: JSON.parse(await content.text(), report === 'sql' ? keepLongIntegers : undefined),
    };
  }

  /**
   * @param {string} report
   * @param {URLSearchParams} parameters
   * @param {AbortSignal} [signal]
   * @returns {Promise<Download>}
   */
  download(report, parameters, signal) {
    if (UNFILTERED_REPORTS.includes(report)) return this.send(report, parameters, signal);
    return this.snapshots.read((snapshot) =>
      this.send(report, withChanges(parameters, { snapshot }), signal),
    );
  }

  /** Forgets the token, and with a reload all that it gave access to. */
  signOut() {
    storedSetting('sessionStorage', 'token', '');
    location.reload();
  }

  /**
   * @param {string} report
   * @param {URLSearchParams} parameters
   * @param {AbortSignal} [signal]
   */
  async send(report, parameters, signal) {
    if (this.running < MAX_REQUESTS) this.running++;
    else await new Promise((resolve) => this.waiting.push(resolve));
    try {
      const response = await this.fetchWithRetries(report, parameters, signal);
      if (response.status === 409 && parameters.has('snapshot')) throw new SnapshotChanged();
      if (!response.ok) throw new Error(await errorText(response));
      const { headers } = response;
      const summary = JSON.parse(headers.get('Farstack-Summary') ?? '{}');
      return { headers, summary, content: await response.blob() };
    } finally {
      const next = this.waiting.shift();
      if (next) next();
      else this.running--;
    }
  }

  /**
   * Repeats the request while the server is busy, and prompts for a token if the server needs one.
   * @param {string} report
   * @param {URLSearchParams} parameters
   * @param {AbortSignal} [signal]
   */
  async fetchWithRetries(report, parameters, signal) {
    for (let retries = 0; ; ) {
      const token = this.token;
      const response = await this.fetchOnce(report, parameters, signal);
      if (response.status === 401 || (response.status === 403 && token)) {
        const lastError = token && (await errorText(response));
        if (token === this.token) this.token = await this.tokenDialog.prompt(lastError);
        storedSetting('sessionStorage', 'token', this.token);
        dispatchEvent(new Event('signin'));
      } else if (response.status === 503 && retries++ < BUSY_RETRIES) {
        await new Promise((resolve) => setTimeout(resolve, BUSY_PAUSE_MS * retries));
      } else {
        return response;
      }
    }
  }

  /**
   * @param {string} report
   * @param {URLSearchParams} parameters
   * @param {AbortSignal} [signal]
   */
  async fetchOnce(report, parameters, signal) {
    const body = parameters.get('sql');
    const query = withChanges(parameters, { sql: null, tz: body === null ? posixZone() : null });
    try {
      return await fetch(`api/v1/${report}?${query}`, {
        method: body === null ? 'GET' : 'POST',
        headers: this.token ? { Authorization: `Bearer ${this.token}` } : {},
        cache: 'no-store',
        body,
        signal,
      });
    } catch {
      throw new Error('The server does not answer. Check that it is running, then refresh.');
    }
  }
}

/**
 * Returns the browser's time zone in POSIX form, which the server uses for times in its messages.
 * POSIX offsets are positive west of Greenwich.
 */
function posixZone() {
  const minutes = new Date().getTimezoneOffset();
  const clock = new Date(Math.abs(minutes) * 60000).toISOString().slice(11, 16);
  return `UTC${minutes < 0 ? '-' : '+'}${clock}`;
}

/**
 * Returns the message of an error response. The body may not be JSON if it comes from a proxy.
 * @param {Response} response
 * @returns {Promise<string>}
 */
async function errorText(response) {
  const body = await response.json().catch(() => null);
  return body?.error ?? `The server answered ${response.status} ${response.statusText}.`;
}

/**
 * A JSON reviver that turns large integers into BigInt. SQLite's integers have 64 bits, and a
 * JavaScript number would round them.
 * @param {string} _name
 * @param {unknown} value
 * @param {{source?: string}} [context] Older browsers do not pass this.
 */
function keepLongIntegers(_name, value, context) {
  const source = context?.source ?? '';
  return /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value;
}
