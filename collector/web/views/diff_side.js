const TIME_OPTIONS = ['--since', '--until'];

/** One side of a comparison. Its controls edit a filter in the syntax of `farstack diff`. */
class DiffSide {
  /**
   * @param {Source} source
   * @param {'base' | 'to'} name
   * @param {string} title
   */
  constructor(source, name, title) {
    this.name = name;
    this.text = h('input', {
      name,
      class: 'code',
      placeholder: '--label version=1 --since 1h',
      spellcheck: 'false',
      onchange: () => navigate({ [name]: this.text.value.trim() }),
    });
    this.list = actionList({ name: `${name}-choice`, 'aria-label': `Choose: ${title}` }, (filter) =>
      this.change((option) => TIME_OPTIONS.includes(option), filter),
    );
    this.timeline = new Timeline(`Timeline: ${title}`, ({ since, until }) =>
      this.change((option) => !TIME_OPTIONS.includes(option), `--since ${since} --until ${until}`),
    );
    // The side's controls take the place of the panel's header.
    this.panel = new Panel(source, `${name}-side`, title);
    this.panel.firstNote = Infinity;
    this.panel.content.append(this.timeline.element);
    this.element = this.panel.element;
    this.element.classList.add('compared');
    this.element.firstChild?.replaceWith(
      h('div', { class: 'side' }, labelled(title, this.text), this.list),
    );
  }

  /** @param {Row[]} choices */
  setChoices(choices) {
    fill(this.list, h('option', { value: '' }, 'choose…'));
    for (const kind of ['label', 'host', 'service']) {
      const group = h('optgroup', { label: kind });
      for (const { value } of choices.filter((row) => row.kind === kind)) {
        group.append(h('option', { value: filterText(kind, value) }, value));
      }
      if (group.children.length) this.list.append(group);
    }
  }

  /** @param {URLSearchParams} state */
  update(state) {
    this.text.value = state.get(this.name) ?? '';
    const options = new Map(filterOptions(this.text.value));
    const [since, until] = TIME_OPTIONS.map((option) => options.get(option));
    const range = [Number(since ?? -Infinity), Number(until ?? Infinity)];
    this.timeline.marked = (since || until) && !range.some(Number.isNaN) ? range : null;
    this.timeline.paint();
    const parameters = sideParameters(reportParameters(state), this.text.value);
    parameters.set('steps', TIMELINE_STEPS);
    this.panel.load('timeline', parameters, (result) => this.timeline.show(result));
  }

  /**
   * @param {(option: string) => boolean} isKept
   * @param {string} added
   */
  change(isKept, added) {
    const kept = filterOptions(currentState().get(this.name) ?? '').filter(([key]) => isKept(key));
    navigate({ [this.name]: [...kept.flat(), added].join(' ') });
  }
}

/**
 * Returns the filters of a side's timeline. The side's own replace shared ones as they do in
 * `farstack diff`. Its range of time is left out, because the timeline only marks that.
 * @param {URLSearchParams} shared
 * @param {string} text
 */
function sideParameters(shared, text) {
  const own = filterOptions(text)
    .filter(([option]) => !TIME_OPTIONS.includes(option))
    .map(([option, value]) => [option === '-e' ? 'event' : option.slice(2), unquoted(value)]);
  /** @type {(filter: string[]) => string} */
  const subject = ([name, value]) => (name === 'label' ? `label ${value.split('=')[0]}` : name);
  const replaced = own.map(subject).filter((name) => name !== 'ignore');
  const kept = [...shared].filter((filter) => !replaced.includes(subject(filter)));
  return new URLSearchParams([...kept, ...own]);
}

/**
 * Removes a word's quotes and backslashes, as a shell does.
 * @param {string} word
 */
function unquoted(word) {
  return word.replace(
    /'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)/gs,
    (_, single, double, escaped) => single ?? double?.replace(/\\(["\\])/g, '$1') ?? escaped,
  );
}

/**
 * @param {string} name
 * @param {string} value
 */
function filterText(name, value) {
  return `--${name} ${/^[\w=.:/@+-]+$/.test(value) ? value : `'${value.replace(/'/g, "'\\''")}'`}`;
}

/**
 * Splits a filter's text into [option, value] pairs. The values keep their quotes.
 * @param {string} text
 * @returns {[string, string][]}
 */
function filterOptions(text) {
  const option = /(--[\w-]+|-e)(?:=|\s+)((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])+)/gs;
  return [...text.matchAll(option)].map(([, name, value]) => [name, value]);
}
