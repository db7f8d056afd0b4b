/**
 * The filters that all reports share. A filter that has no control of its own, or an additional
 * value of one, is shown as a removable chip.
 */
class FilterBar {
  /** @param {Source} source An exported file can only choose the frames, if even that. */
  constructor(source) {
    this.offersFrames = !(source instanceof ExportedFile) || source.offersFrames;
    /** @type {Row[]} */
    this.choices = [];
    /** @type {string | null} */
    this.shown = null;
    /** @type {Record<string, HTMLSelectElement>} */
    this.lists = {};
    /** @type {Record<string, HTMLInputElement>} */
    this.patterns = {};
    this.chips = h('div', { class: 'chips' });
    this.stateField = this.list('state', 'State');
    this.labels = actionList({ name: 'label' }, (label) =>
      navigate({ label: [...new Set([...currentState().getAll('label'), label])] }),
    );
    // If the URL names no event, only the reports tell which one the server chose.
    this.showsWaits = false;
    addEventListener('eventshown', (event) => {
      this.showsWaits = /** @type {CustomEvent} */ (event).detail.is_wait;
      this.update(currentState());
    });
    this.frames = new Segments(
      'Frames',
      [
        ['', 'All'],
        ['runtime', 'Runtime'],
        ['native', 'Native'],
      ],
      (frames) => navigate({ frames, zoom: null, namesake: null }),
    );
    this.framesField = h(
      'div',
      {
        class: 'field frames',
        title: 'Show the functions of languages such as Python, the native ones, or both',
      },
      h('span', {}, 'Frames'),
      this.frames.element,
    );
    const filters = [
      this.list('event', 'Event'),
      this.stateField,
      this.list('host', 'Host'),
      this.list('service', 'Service'),
      this.list('comm', 'Process'),
      labelled('Label', this.labels),
      this.pattern('focus', 'Focus', 'regex to keep'),
      this.pattern('ignore', 'Ignore', 'regex to drop'),
    ];
    this.element = h(
      'div',
      { class: 'filters', role: 'search', 'aria-label': 'Filters' },
      ...(source.isLive ? [...filters, this.framesField, this.chips] : [this.framesField]),
    );
  }

  /** @type {(name: string, title: string) => HTMLElement} */
  list(name, title) {
    // Changing the event clears the state filter, because only offcpu samples have a state.
    const cleared = name === 'event' && { state: null };
    const select = stateList({ name }, (value) => ({ [name]: value, ...cleared }));
    this.lists[name] = select;
    return labelled(title, select);
  }

  /** @type {(name: string, title: string, placeholder: string) => HTMLElement} */
  pattern(name, title, placeholder) {
    const input = h('input', {
      name,
      placeholder,
      spellcheck: 'false',
      title: 'Applies to each stack that has a matching function',
      onchange: () => navigate({ [name]: input.value }),
    });
    this.patterns[name] = input;
    return labelled(title, input);
  }

  /** @param {Row[]} choices */
  setChoices(choices) {
    this.choices = choices;
    this.shown = null;
  }

  /** @param {URLSearchParams} state */
  update(state) {
    this.frames.show(state.get('frames')?.replace(/^all$/, '') ?? '');
    this.framesField.hidden = !seenLanguages.size && !state.has('frames');
    this.stateField.hidden = !this.showsWaits && !state.has('state');

    // Rebuild the lists only when a filter has changed, because they can be long.
    const filters = String(reportParameters(state));
    if (filters === this.shown) return;
    this.shown = filters;
    for (const [name, select] of Object.entries(this.lists)) {
      const options = this.choices.filter((row) => row.kind === name).map((row) => [row.value]);
      setOptions(
        select,
        [['', name === 'event' ? 'default' : 'all'], ...options],
        state.get(name) ?? '',
      );
    }
    // New choices can arrive while a pattern is being typed, and must not erase it.
    for (const [name, input] of Object.entries(this.patterns)) {
      const pattern = state.get(name) ?? '';
      if (pattern !== input.defaultValue) input.value = input.defaultValue = pattern;
    }

    const unused = this.choices
      .filter((row) => row.kind === 'label')
      .map((row) => [row.value])
      .filter(([label]) => !state.getAll('label').includes(label));
    setOptions(this.labels, [['', unused.length ? 'add…' : 'none'], ...unused], '');

    const names = FILTER_NAMES.filter((name) => !['since', 'until', 'frames'].includes(name));
    fill(
      this.chips,
      ...names.flatMap((name) => {
        const hasControl = name in this.lists || name in this.patterns;
        return state
          .getAll(name)
          .slice(hasControl ? 1 : 0)
          .map((value) => this.chip(name, value));
      }),
    );
  }

  /** @type {(name: string, value: string) => HTMLElement} */
  chip(name, value) {
    const text = name === 'label' ? value : `${name}: ${value}`;
    return button(
      text,
      () => {
        navigate({
          [name]: currentState()
            .getAll(name)
            .filter((other) => other !== value),
        });
        this.labels.focus();
      },
      { class: 'chip', 'aria-label': `Remove the filter ${text}` },
    );
  }
}
