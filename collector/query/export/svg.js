// Zoom and search for the flame graph that svg.c draws. The frames are in preorder.
// @ts-check
(() => {
  'use strict';
  const CELL_WIDTH = 6.7;
  const TEXT_INSET = 3;
  const MIN_LABEL_CELLS = 3;

  /**
   * @typedef {object} Frame
   * @property {Element} element
   * @property {string} name
   * @property {number} depth
   * @property {number} x The position before any zoom. The widths are also those before zooming.
   * @property {number} width
   * @property {{rect: SVGRectElement, width: number}[]} parts The rectangles of the frame and of its
   *     stitched part.
   */

  /** @type {Frame[]} */
  const frames = Array.from(document.querySelectorAll('.frame'), (element) => {
    const [heading] = (element.querySelector('title')?.textContent ?? '').split('\n');
    const parts = Array.from(element.querySelectorAll('rect'), (rect) => ({
      rect,
      width: Number(rect.getAttribute('width')),
    }));
    return {
      element,
      name: heading.slice(0, heading.lastIndexOf(' (')),
      depth: Number(element.getAttribute('data-depth')),
      x: Number(parts[0].rect.getAttribute('x')),
      width: parts[0].width,
      parts,
    };
  });
  const [root] = frames;
  let searched = '';

  /**
   * @param {string} name
   * @param {number} width
   * @returns {string}
   */
  function fitLabel(name, width) {
    const cells = Math.floor((width - 2 * TEXT_INSET) / CELL_WIDTH);
    if (cells < MIN_LABEL_CELLS) return '';
    let used = 0;
    let shortened = '';
    for (const character of name) {
      used += character >= '\u0800' ? 2 : 1;
      if (used > cells) return `${shortened}\u2026`;
      if (used < cells) shortened += character;
    }
    return name;
  }

  /**
   * @param {Frame} frame
   * @param {number} x
   * @param {number} scale
   */
  function place(frame, x, scale) {
    for (const { rect, width } of frame.parts) {
      rect.setAttribute('x', String(x));
      rect.setAttribute('width', String(width * scale));
    }
    const label = /** @type {Element} */ (frame.element.lastElementChild);
    label.setAttribute('x', String(x + TEXT_INSET));
    label.textContent = fitLabel(frame.name, frame.width * scale);
  }

  /** @param {number} index */
  function zoom(index) {
    const target = frames[index];
    const scale = root.width / target.width;
    for (const { element } of frames) element.setAttribute('display', 'none');
    for (let i = index; i === index || frames[i]?.depth > target.depth; i++) {
      place(frames[i], root.x + (frames[i].x - target.x) * scale, scale);
      frames[i].element.removeAttribute('display');
      frames[i].element.classList.remove('above');
    }
    for (let i = index, depth = target.depth - 1; depth >= 0; i--) {
      if (frames[i].depth !== depth) continue;
      place(frames[i], root.x, root.width / frames[i].width);
      frames[i].element.removeAttribute('display');
      frames[i].element.classList.add('above');
      depth--;
    }
    resetButton.setAttribute('display', index ? 'inline' : 'none');
  }

  /**
   * A name matches if it contains the text, or if it matches the text as a regular expression.
   * Both are tried because function names often contain ( [ * and +.
   * @param {string} text
   * @returns {(name: string) => boolean}
   */
  function matcher(text) {
    try {
      const pattern = new RegExp(text);
      return (name) => name.includes(text) || pattern.test(name);
    } catch {
      return (name) => name.includes(text);
    }
  }

  /** @param {string} text */
  function search(text) {
    searched = text;
    const matches = matcher(text);
    let width = 0;
    let countedDepth = Infinity; // A match below another match is not counted again.
    for (const frame of frames) {
      const isMatch = text !== '' && frame !== root && matches(frame.name);
      frame.element.classList.toggle('match', isMatch);
      if (frame.depth > countedDepth) continue;
      countedDepth = isMatch ? frame.depth : Infinity;
      if (isMatch) width += frame.width;
    }
    document.documentElement.classList.toggle('searching', text !== '');
    const percent = ((100 * width) / root.width).toFixed(2);
    searchButton.textContent = text ? `${fitLabel(text, 200)}: ${percent}%` : 'Search (/)';
  }

  function promptForSearch() {
    search(prompt('Highlight the functions that match', searched) ?? searched);
  }

  /**
   * @param {string} id
   * @param {number} y
   * @param {() => void} action
   * @returns {Element}
   */
  function addButton(id, y, action) {
    const button = document.createElementNS('http://www.w3.org/2000/svg', 'text');
    const attributes = { id, class: 'button', x: root.x + root.width, y, 'text-anchor': 'end' };
    for (const [name, value] of Object.entries(attributes)) button.setAttribute(name, `${value}`);
    button.addEventListener('click', action);
    return document.documentElement.appendChild(button);
  }

  const searchButton = addButton('search', 72, promptForSearch);
  const resetButton = addButton('reset', 48, () => zoom(0));
  searchButton.textContent = 'Search (/)';
  resetButton.textContent = 'Reset zoom (Esc)';
  resetButton.setAttribute('display', 'none');
  frames.forEach(({ element }, index) => element.addEventListener('click', () => zoom(index)));
  document.addEventListener('keydown', (event) => {
    if (event.key === '/') {
      event.preventDefault();
      promptForSearch();
    } else if (event.key === 'Escape') {
      zoom(0);
      search('');
    }
  });
})();
