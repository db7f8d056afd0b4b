// The light and dark themes. styles/base.css defines the colours, and canvases read them from
// there.

/** @param {string} name */
function themeColor(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** Creates the theme button. The page follows the system's theme until the user picks the other. */
function themeButton() {
  const system = matchMedia('(prefers-color-scheme: dark)');
  const systemTheme = () => (system.matches ? 'dark' : 'light');
  let chosen = storedSetting('localStorage', 'theme');

  const toggle = button(
    '◐',
    () => {
      const other = (chosen || systemTheme()) === 'dark' ? 'light' : 'dark';
      chosen = storedSetting('localStorage', 'theme', other === systemTheme() ? '' : other);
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
function repaintOnChange(element, paint) {
  new ResizeObserver(() => requestAnimationFrame(paint)).observe(element);
  addEventListener('themechange', paint);
}

/**
 * Clears a canvas and sizes it to the screen's resolution. Returns a context whose coordinates are
 * CSS pixels.
 * @param {HTMLCanvasElement} canvas
 */
function resetCanvas(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext('2d'));
  context.scale(devicePixelRatio, devicePixelRatio);
  context.textBaseline = 'middle';
  return context;
}
