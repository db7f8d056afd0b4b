const SAVED_FILE_LIFETIME_MS = 60000;

/**
 * Hands a file to the browser as a download.
 * @param {Blob} content
 * @param {string} name
 */
function saveFile(content, name) {
  const href = URL.createObjectURL(content);
  h('a', { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), SAVED_FILE_LIFETIME_MS);
}
