const EXPORTS = [
  ['html', 'profile.html', 'Web page that works offline'],
  ['svg', 'profile.svg', 'SVG flame graph'],
  ['pprof', 'profile.pb.gz', 'pprof profile'],
  ['folded', 'profile.folded', 'Folded stacks'],
];
const OBJECT_URL_LIFETIME_MS = 60000;

/**
 * Creates the menu that exports the selected samples. It downloads with fetch, because a plain link
 * could not send the token.
 * @param {Server} server
 */
function exportMenu(server) {
  const status = h('p', { role: 'status' });

  /** @type {(format: string, download: string) => Promise<void>} */
  const save = async (format, download) => {
    fill(status, 'Exporting…');
    try {
      const file = await server.download('export', reportParameters(currentState(), { format }));
      const href = URL.createObjectURL(file.content);
      h('a', { href, download }).click();
      setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
      fill(status);
      close();
    } catch (error) {
      fill(status, /** @type {Error} */ (error).message);
    }
  };

  const opener = h('summary', {}, 'Export');
  const menu = h(
    'details',
    { class: 'menu', onkeydown: (event) => event.key === 'Escape' && close() },
    opener,
    h(
      'div',
      {},
      ...EXPORTS.map(([format, file, text]) => button(text, () => save(format, file))),
      status,
    ),
  );
  function close() {
    if (menu.matches(':focus-within')) opener.focus();
    menu.open = false;
  }
  addEventListener('pointerdown', (event) => event.composedPath().includes(menu) || close());
  return menu;
}
