// The dialog that starts, lists and cancels boosts. docs/boost.md describes its routes.

/**
 * @typedef {{host: string, answer: string, hz: number | null, reason: string | null}} BoostAnswer
 * @typedef {{id: string, hz: number, seconds_left: number, hosts: string[], services: string[],
 *   labels: string[], agents: BoostAnswer[]}} Boost
 */

const BOOST_FILTERS = ['host', 'service', 'label'];
const FILTERS_THAT_BOOSTS_LACK = [
  ['container', 'container'],
  ['comm', 'process'],
  ['thread', 'thread'],
  ['pid', 'pid'],
];
const BOOST_DURATIONS = [
  ['30s', '30 seconds'],
  ['2m', '2 minutes'],
  ['10m', '10 minutes'],
  ['1h', '1 hour'],
];
const BOOST_LIST_INTERVAL_MS = 2000;
const MAX_BOOST_ANSWERS = 200;
/** @type {Record<string, 'good' | 'bad' | 'warning'>} */
const BOOST_TONES = { boosted: 'good', capped: 'warning', refused: 'bad', 'no answer': 'bad' };

/** @param {Server} server */
function boostButton(server) {
  return button('Boost', () => new BoostDialog(server).open(), {
    class: 'quiet',
    title: 'Sample at a higher rate for a while',
  });
}

/** It lives until it is closed, and so does the admin token that is typed into it. */
class BoostDialog {
  /** @param {Server} server */
  constructor(server) {
    this.server = server;
    const filters = [...currentState()];
    this.selection = filters.filter(([name]) => BOOST_FILTERS.includes(name));
    const lacking = FILTERS_THAT_BOOSTS_LACK.filter(([name]) => currentState().has(name)).map(
      ([, title]) => title,
    );

    this.chips = h('div', { class: 'selection' });
    this.rate = h('input', {
      type: 'number',
      name: 'frequency',
      min: 1,
      value: 499,
      required: true,
    });
    this.duration = h('select', { name: 'duration' });
    setOptions(this.duration, BOOST_DURATIONS, '2m');
    // The token goes into an HTTP header, so only printable ASCII is allowed.
    this.token = h('input', { type: 'password', name: 'token', pattern: '\\s*[!-~]+\\s*' });
    this.tokenField = labelled('Admin token', this.token);
    this.tokenField.hidden = true;
    this.starter = h('button', { class: 'primary' }, 'Start');
    this.form = h(
      'form',
      { onsubmit: (event) => this.start(event) },
      h('p', { class: 'muted' }, 'Samples these at a higher rate for a while. Cores stay right.'),
      this.chips,
      lacking.length > 0 &&
        h(
          'p',
          { class: 'warning' },
          `A boost selects by host, service and label only, so it is not narrowed by ${lacking.join(' or ')}.`,
        ),
      h(
        'div',
        { class: 'settings' },
        labelled('Rate in Hz', this.rate),
        labelled('For', this.duration),
        this.tokenField,
        this.starter,
      ),
    );
    this.outcome = h('div', { class: 'outcome', role: 'status' });
    this.running = h('div', { class: 'running' });
    this.shownList = '';
    this.listCount = 0;
    this.timer = 0;
    this.dialog = h(
      'dialog',
      { class: 'boost', 'aria-label': 'Boost', onclose: () => this.close() },
      h(
        'header',
        {},
        h('h2', {}, 'Boost'),
        button('Close', () => this.dialog.close(), { class: 'quiet' }),
      ),
      this.form,
      this.outcome,
      this.running,
    );
  }

  open() {
    this.showSelection();
    document.body.append(this.dialog);
    this.dialog.showModal();
    this.rate.focus();
    this.timer = setInterval(() => this.loadList(), BOOST_LIST_INTERVAL_MS);
    this.whileBusy(async () => {});
  }

  close() {
    clearInterval(this.timer);
    this.dialog.remove();
  }

  showSelection() {
    const chips = this.selection.map((filter) => {
      const remove = () => {
        this.selection = this.selection.filter((other) => other !== filter);
        this.showSelection();
        this.rate.focus();
      };
      const [name, value] = filter;
      return button(name === 'label' ? value : `${name}: ${value}`, remove, { class: 'chip' });
    });
    const everything = h(
      'p',
      {},
      h('strong', {}, 'Every process on every host. '),
      'To boost less, first choose a host, a service or a label in the filters.',
    );
    fill(this.chips, ...(chips.length ? chips : [everything]));
  }

  /**
   * Returns the status and the JSON of the response. If it is not a success, that has `error`.
   * @param {string} method
   * @param {string} suffix
   * @param {string} token
   */
  async request(method, suffix, token) {
    const response = await fetch(`api/v1/boosts${suffix}`, {
      method,
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      cache: 'no-store',
    }).catch(() => null);
    if (!response) return { status: 0, error: 'The server does not answer.' };
    const { status } = response;
    const body = await response.json().catch(() => null);
    return { status, ...(body ?? { error: `The server answered with status ${status}.` }) };
  }

  /**
   * Runs an action, and then shows the boosts that are running.
   * @param {() => Promise<void>} action
   */
  async whileBusy(action) {
    this.dialog.setAttribute('aria-busy', 'true');
    this.starter.disabled = true;
    await action();
    await this.loadList();
    this.starter.disabled = false;
    this.dialog.removeAttribute('aria-busy');
  }

  /**
   * Sends a request that needs the role admin. If the token lacks it, asks for another.
   * @param {string} method
   * @param {string} suffix
   * @param {(boost: Boost) => Child[]} describe Says what a success has done.
   */
  change(method, suffix, describe) {
    return this.whileBusy(async () => {
      fill(this.outcome, h('p', { class: 'muted' }, 'Waiting for the agents…'));
      const typed = this.token.value.trim();
      const result = await this.request(method, suffix, typed || this.server.token);
      if (result.status === 401 || (result.status === 403 && (typed || this.server.token))) {
        this.tokenField.hidden = false;
        this.token.focus();
        const request = 'This needs a token with the role “admin”. Enter one, and try again.';
        fill(
          this.outcome,
          typed ? boostError(result.error) : h('p', { class: 'warning' }, request),
        );
      } else if (result.error) {
        fill(this.outcome, boostError(result.error), boostAnswers(result.agents ?? []));
      } else {
        fill(this.outcome, ...describe(result));
      }
    });
  }

  /** @param {Event} event */
  start(event) {
    event.preventDefault();
    const parameters = new URLSearchParams([
      ['frequency', this.rate.value],
      ['duration', this.duration.value],
      ...this.selection,
    ]);
    this.change('POST', `?${parameters}`, ({ id }) => [
      h('p', {}, `Boost ${id} has started. After about 20 seconds, Refresh shows its samples.`),
    ]);
  }

  /** @param {string} id */
  cancel(id) {
    if (!this.token.reportValidity()) return;
    this.change('DELETE', `/${id}`, ({ agents }) => [
      h('p', {}, `Boost ${id} is cancelled.`),
      boostAnswers(agents.filter(({ answer }) => answer === 'no answer')),
    ]);
  }

  async loadList() {
    const count = ++this.listCount;
    const result = await this.request('GET', '', this.server.token);
    if (count !== this.listCount) return;
    this.form.hidden = result.status === 404;
    /** @type {Boost[]} */
    const boosts = result.boosts ?? [];
    // The list is drawn again only when more than its times change, so that it keeps the focus.
    const key = JSON.stringify(result, (name, value) => (name === 'seconds_left' ? 0 : value));
    if (key !== this.shownList) fill(this.running, ...this.describeList(result, boosts));
    this.shownList = key;
    this.running.querySelectorAll('.left').forEach((element, index) => {
      fill(element, `${formatDuration(boosts[index].seconds_left)} left`);
    });
  }

  /**
   * @param {{status: number, error?: string}} result
   * @param {Boost[]} boosts
   */
  describeList({ status, error }, boosts) {
    if (status === 404) {
      const text =
        'This server only reads samples, and has no agents. Boost on a collector’s page.';
      return [h('p', { class: 'muted' }, text)];
    }
    if (error) return [boostError(error)];
    if (!boosts.length) return [h('p', { class: 'muted' }, 'No boost is running.')];
    return boosts.map(({ id, hz, hosts, services, labels, agents }) =>
      h(
        'section',
        { 'aria-label': `Boost ${id}` },
        h(
          'header',
          {},
          h(
            'p',
            {},
            h('strong', {}, [...services, ...labels, ...hosts].join(', ') || 'Everything'),
            h('span', { class: 'muted' }, ` · ${id} · ${hz} Hz · `, h('span', { class: 'left' })),
          ),
          button('Cancel', () => this.cancel(id)),
        ),
        boostAnswers(agents),
      ),
    );
  }
}

/** @param {string} text */
function boostError(text) {
  return h('p', { class: 'message error', role: 'alert' }, text);
}

/**
 * Lists the agents' answers. Those that need a look come first.
 * @param {BoostAnswer[]} agents
 */
function boostAnswers(agents) {
  const sorted = [...agents].sort(
    (a, b) => Number(a.answer === 'boosted') - Number(b.answer === 'boosted'),
  );
  const rows = sorted
    .slice(0, MAX_BOOST_ANSWERS)
    .map(({ host, answer, hz, reason }) =>
      h(
        'li',
        {},
        h('span', {}, host),
        badge(answer, BOOST_TONES[answer] ?? 'plain'),
        h('span', { class: 'muted' }, [hz && `${hz} Hz`, reason].filter(Boolean).join(': ')),
      ),
    );
  const omitted = agents.length - rows.length;
  if (omitted) rows.push(h('li', { class: 'muted' }, h('span', {}, `and ${omitted} more`)));
  return rows.length > 0 && h('ul', { class: 'answers' }, ...rows);
}
