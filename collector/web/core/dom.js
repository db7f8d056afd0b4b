// Helpers that build DOM elements. Strings only ever become text nodes, because function and host
// names are untrusted.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {(event: any) => void} Listener */

/**
 * Creates an element. Attributes that are false or undefined are left out, and a function such as
 * `onclick` becomes an event listener.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number | boolean | undefined | Listener>} attributes
 * @param {Child[]} children
 */
function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === 'function') element.addEventListener(name.slice(2), value);
    else if (value !== false && value !== undefined) element.setAttribute(name, String(value));
  }
  fill(element, ...children);
  return element;
}

/**
 * Replaces an element's children. Empty and false children are skipped.
 * @param {Element} element
 * @param {Child[]} children
 */
function fill(element, ...children) {
  element.textContent = '';
  for (const child of children) {
    if (child) element.append(typeof child === 'string' ? printable(child) : child);
  }
}

/**
 * @param {string} text
 * @param {() => void} onclick
 * @param {Record<string, string>} attributes
 */
function button(text, onclick, attributes = {}) {
  return h('button', { type: 'button', onclick, ...attributes }, text);
}

/**
 * @param {string} text
 * @param {HTMLElement} control
 */
function labelled(text, control) {
  return h('label', { class: 'field' }, h('span', {}, text), control);
}

/**
 * Sets a select's options from [value, text] pairs. If the chosen value is not among them it is
 * added, so that a filter from an old link stays visible.
 * @param {HTMLSelectElement} select
 * @param {string[][]} options
 * @param {string} chosen
 */
function setOptions(select, options, chosen) {
  const all = options.some(([value]) => value === chosen) ? options : [...options, [chosen]];
  fill(select);
  for (const [value, text] of all) select.append(h('option', { value }, text ?? value));
  select.value = chosen;
}

/** A row of buttons of which at most one is pressed. */
class Segments {
  /**
   * @param {string} label
   * @param {string[][]} options [value, text]
   * @param {(value: string) => void} choose
   */
  constructor(label, options, choose) {
    this.buttons = options.map(([value, text]) => button(text, () => choose(value), { value }));
    this.element = h(
      'div',
      { class: 'segments', role: 'group', 'aria-label': label },
      ...this.buttons,
    );
  }

  /** @param {string | null} value */
  show(value) {
    for (const each of this.buttons) each.setAttribute('aria-pressed', `${each.value === value}`);
  }
}

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}
