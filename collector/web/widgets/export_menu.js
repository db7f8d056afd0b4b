/** @type {{format: string, ending: string, title: string, canInvert?: boolean}[]} */
const EXPORTS = [
  { format: 'html', ending: 'html', title: 'Web page that works offline', canInvert: true },
  { format: 'svg', ending: 'svg', title: 'SVG flame graph', canInvert: true },
  { format: 'pprof', ending: 'pb.gz', title: 'pprof profile' },
  { format: 'folded', ending: 'folded', title: 'Folded stacks' },
];
const MAX_NAMED_FILTERS_LENGTH = 100;

/**
 * Returns a name such as "profile_cpu-clock_host-web1_20310504-130200_20310504-140200.svg". Folded
 * stacks have no other place to say what was selected.
 * @param {URLSearchParams} parameters
 * @param {Summary} summary
 * @param {string} ending
 */
function exportFileName(parameters, { event, start, end }, ending) {
  const filters = [...reportParameters(parameters, { event: null, since: null, until: null })]
    .map(([name, value]) => (name === 'label' ? value : `${name}-${value}`))
    .map((part) => part.replace(/[^\w.]+/g, '-').replace(/^-|-$/g, ''));
  const selected = [event.replace(/[^\w.]+/g, '-'), ...filters].join('_');
  const parts = [
    'profile',
    selected.slice(0, MAX_NAMED_FILTERS_LENGTH),
    parameters.has('invert') && 'inverted',
    ...[start, end].map((time) => formatTime(time).replace(/[-:]/g, '').replace(' ', '-')),
  ];
  return `${parts.filter(Boolean).join('_')}.${ending}`;
}

/**
 * Says what the menu would save, where that differs from what the page shows.
 * @param {URLSearchParams} state
 */
function describeExport(state) {
  const filters = [...reportParameters(state)].map(([name, value]) => {
    const isTime = ['since', 'until'].includes(name) && /^\d+$/.test(value);
    return `${name} ${isTime ? formatTime(Number(value)) : value}`;
  });
  return [
    filters.length ? `Saves the samples with ${filters.join(', ')}.` : 'Saves all samples.',
    state.get('view') === 'diff' && 'The two sides of the comparison are not kept apart.',
    state.has('invert') && 'The page and the SVG are inverted. pprof and folded stacks never are.',
  ]
    .filter(Boolean)
    .join(' ');
}

/**
 * Creates the menu that exports the selected samples. It downloads with fetch, because a plain link
 * could not send the token.
 * @param {Server} server
 */
function exportMenu(server) {
  const selection = h('p', { class: 'selection' });
  const status = h('p', { role: 'status' });

  /** @type {(text: string, isError?: boolean) => void} */
  const report = (text, isError = false) => {
    fill(status, text);
    status.classList.toggle('error', isError);
  };

  /** @param {(typeof EXPORTS)[number]} kind */
  const save = async ({ format, ending, canInvert }) => {
    const state = currentState();
    // The page's shares are of weights, and counts would differ where hosts sample at other rates.
    const parameters = reportParameters(state, {
      format,
      weight: format === 'folded' ? '1' : null,
      invert: canInvert && state.has('invert') ? '1' : null,
    });
    report('Exporting…');
    try {
      const { summary, content } = await server.download('export', parameters);
      if (summary.why_empty) throw new Error(summary.why_empty);
      saveFile(content, exportFileName(parameters, summary, ending));
      report('');
      close();
    } catch (error) {
      report(`Nothing was saved: ${/** @type {Error} */ (error).message}`, true);
      menu.open = true;
    }
  };

  const describe = () => {
    fill(selection, describeExport(currentState()));
    report('');
  };
  const opener = h('summary', { onclick: describe }, 'Export');
  const menu = h(
    'details',
    { class: 'menu', onkeydown: (event) => event.key === 'Escape' && close() },
    opener,
    h('div', {}, ...EXPORTS.map((kind) => button(kind.title, () => save(kind))), selection, status),
  );
  function close() {
    if (menu.matches(':focus-within')) opener.focus();
    menu.open = false;
  }
  addEventListener('pointerdown', (event) => event.composedPath().includes(menu) || close());
  return menu;
}
