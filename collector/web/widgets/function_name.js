// About this many characters of a name fit in a table when the details are open next to it.
const LONG_NAME_LENGTH = 48;

/**
 * Returns a button with a function's name. A long name with scopes loses its template arguments and
 * parameters. If it is still too wide, it loses its start, so that the method stays in view.
 * @param {string} name
 * @param {Located} located
 * @param {() => void} onclick
 * @param {number} room A name with more characters is long.
 */
function functionButton(name, { language }, onclick, room = LONG_NAME_LENGTH) {
  const isScoped = scopesOf(name, Boolean(language)).length > 1;
  const text = isScoped ? withShortLists(name, room, Boolean(language)) : name;
  const link = button('', onclick, { class: 'link', title: printable(name) });
  link.classList.toggle('scoped', isScoped);
  fill(link, h('bdi', { dir: 'ltr' }, text));
  return link;
}
