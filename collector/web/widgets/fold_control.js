/** The checkbox "Fold callers". The URL has `callers=all` while it is off. */
class FoldControl {
  /** @param {string} name */
  constructor(name) {
    this.box = h('input', {
      type: 'checkbox',
      name,
      onchange: () => navigate({ callers: this.isOn ? null : 'all' }),
    });
    const title = 'Hide the callers that only pass their cost on, such as main';
    this.element = h('label', { class: 'check', hidden: true, title }, this.box, 'Fold callers');
  }

  get isOn() {
    return this.box.checked;
  }

  /** @param {URLSearchParams} state */
  update(state) {
    this.box.checked = state.get('callers') !== 'all';
  }
}
