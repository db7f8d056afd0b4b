// A closed <select> fires `change` for every value that the arrow keys or typing pass on the way.

/**
 * Calls `onChange` at each change of a list, and tells it whether a key made the change.
 * @param {HTMLSelectElement} select
 * @param {(isPassing: boolean) => void} onChange
 */
function watchList(select, onChange) {
  /** @type {Event | null} */
  let key = null;
  // The list changes as the default action of a key, before any timer runs.
  for (const type of ['keydown', 'keypress'])
    select.addEventListener(type, (event) => {
      key = event;
      setTimeout(() => key === event && (key = null));
    });
  select.addEventListener('change', () => onChange(key !== null));
}

/**
 * Creates a list that keeps its value in the URL. A run of keys is one step for Back.
 * @param {Record<string, string>} attributes
 * @param {(value: string) => Changes} changesFor
 */
function stateList(attributes, changesFor) {
  const select = h('select', { ...attributes, onblur: endGesture });
  watchList(select, (isPassing) => navigate(changesFor(select.value), isPassing ? select : null));
  return select;
}

/**
 * Creates a list whose choice does something, and which then returns to its first option. A value
 * that is reached with keys counts only on Enter, or when the focus leaves.
 * @param {Record<string, string>} attributes
 * @param {(value: string) => void} onChoose
 */
function actionList(attributes, onChoose) {
  const choose = () => {
    const { value } = select;
    select.value = '';
    if (value) onChoose(value);
  };
  const select = h('select', {
    ...attributes,
    onblur: choose,
    onkeydown: (event) => {
      if (event.key === 'Escape') select.value = '';
      if (event.key !== 'Enter' || !select.value) return;
      event.preventDefault();
      choose();
    },
  });
  watchList(select, (isPassing) => isPassing || choose());
  return select;
}
