// The control that chooses the keys of `top`, which the URL holds as `by=service,function`.

const STACK_KEYS = ['function', 'module', 'language', 'activity'];
const SAMPLE_KEYS = ['host', 'service', 'container', 'exe', 'comm', 'thread', 'pid', 'state'];
// A label of one of these names takes the place of the key, as it does on the server.
const YIELDING_KEYS = ['language', 'activity', 'exe'];

/** Has a list for each chosen key, and one more that adds a key. */
class GroupingControl {
  /** @param {(keys: string[], control: Element | null) => void} choose As for navigate(). */
  constructor(choose) {
    this.choose = choose;
    /** @type {string[]} */
    this.keys = [];
    /** @type {HTMLSelectElement[]} */
    this.lists = [];
    this.element = h('div', { class: 'grouping', role: 'group', 'aria-label': 'Group by' });
  }

  /**
   * @param {string} by
   * @param {Row[]} choices
   */
  update(by, choices) {
    const builtIn = [...STACK_KEYS, ...SAMPLE_KEYS];
    const labels = [...labelValues(choices).keys()].map((key) =>
      builtIn.includes(key) && !YIELDING_KEYS.includes(key) ? `label:${key}` : key,
    );
    const offered = [...new Set([...builtIn, ...labels])];
    this.keys = splitKeys(by, labels);

    // The lists are reused, because replacing one would lose the keyboard focus.
    while (this.lists.length > this.keys.length + 1) this.lists.pop()?.remove();
    while (this.lists.length <= this.keys.length) this.addList();
    this.lists.forEach((list, index) => {
      const chosen = this.keys[index] ?? '';
      const options = offered
        .filter((key) => key === chosen || !index || !this.keys.includes(key))
        .map((key) => [key, `${index ? 'and' : 'by'} ${key}`]);
      if (index) options.unshift(['', chosen ? '(remove)' : 'and…']);
      setOptions(list, options, chosen);
      list.classList.toggle('unused', !chosen);
    });
  }

  addList() {
    const index = this.lists.length;
    const list = h('select', {
      name: index ? `by${index + 1}` : 'by',
      'aria-label': index ? `Key ${index + 1}` : 'Group by',
      onblur: endGesture,
    });
    watchList(list, (isPassing) => {
      const keys = [...this.keys];
      keys[index] = list.value;
      this.choose([...new Set(keys.filter(Boolean))], isPassing ? list : null);
    });
    this.lists.push(list);
    this.element.append(list);
  }
}

/**
 * Splits a list of keys at its commas, apart from those within a label's key.
 * @param {string} by
 * @param {string[]} labels
 */
function splitKeys(by, labels) {
  const parts = by.split(',');
  const keys = [];
  while (parts.length) {
    let count = parts.length;
    while (count > 1 && !labels.includes(parts.slice(0, count).join(','))) count--;
    keys.push(parts.splice(0, count).join(','));
  }
  return keys;
}
