// Light and dark. The colours are in styles/base.css, from where canvases read them too.

/** @param {string} name */
function themeColor(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** The theme follows the system's until this button chooses the other one. */
function themeButton() {
  const system = matchMedia('(prefers-color-scheme: dark)');
  const systemTheme = () => (system.matches ? 'dark' : 'light');
  let chosen = remembered('localStorage', 'theme');

  const toggle = button(
    '◐',
    () => {
      const other = (chosen || systemTheme()) === 'dark' ? 'light' : 'dark';
      chosen = remembered('localStorage', 'theme', other === systemTheme() ? '' : other);
      apply();
    },
    { class: 'quiet', 'aria-label': 'Dark theme', title: 'Light or dark' },
  );

  function apply() {
    const theme = chosen || systemTheme();
    document.documentElement.dataset.theme = theme;
    toggle.setAttribute('aria-pressed', `${theme === 'dark'}`);
    dispatchEvent(new Event('themechange'));
  }
  system.addEventListener('change', apply);
  apply();
  return toggle;
}

/**
 * Calls `paint` whenever the element's size or the theme changes.
 * @param {Element} element
 * @param {() => void} paint
 */
function keepPainted(element, paint) {
  new ResizeObserver(() => requestAnimationFrame(paint)).observe(element);
  addEventListener('themechange', paint);
}

/**
 * Clears a canvas, and gives it the screen's resolution under coordinates in CSS pixels.
 * @param {HTMLCanvasElement} canvas
 */
function freshContext(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext('2d'));
  context.scale(devicePixelRatio, devicePixelRatio);
  context.textBaseline = 'middle';
  return context;
}
