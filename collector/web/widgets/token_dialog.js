/** Prompts for a token. All the requests that are waiting for one share a single dialog. */
class TokenDialog {
  constructor() {
    /** @type {Promise<string> | null} */
    this.pending = null;
  }

  /** @param {string} lastError Why the last token was refused, if there was one. */
  prompt(lastError) {
    this.pending =
      this.pending ??
      new Promise((resolve) => {
        // The token goes into an HTTP header, so only printable ASCII is allowed.
        const input = h('input', { type: 'password', required: true, pattern: '\\s*[!-~]+\\s*' });
        /** @param {Event} event */
        const onsubmit = (event) => {
          event.preventDefault();
          dialog.remove();
          this.pending = null;
          resolve(input.value.trim());
        };
        // Nothing works without a token, so Escape does not dismiss this.
        const dialog = h(
          'dialog',
          { 'aria-label': 'Sign in', onclose: () => dialog.showModal() },
          h(
            'form',
            { onsubmit },
            h('h2', {}, 'Sign in'),
            h(
              'p',
              { class: 'muted' },
              'This collector needs a token with the role “read”. ',
              'It is kept until you sign out or close this tab.',
            ),
            lastError && h('p', { class: 'message error', role: 'alert' }, lastError),
            labelled('Token', input),
            h('button', { class: 'primary' }, 'Sign in'),
          ),
        );
        document.body.append(dialog);
        dialog.showModal();
      });
    return this.pending;
  }
}

/**
 * Creates the button that forgets the token. It shows only while there is one.
 * @param {Server} server
 */
function signOutButton(server) {
  const element = button('Sign out', () => server.signOut(), { class: 'quiet', id: 'sign-out' });
  element.hidden = !server.token;
  addEventListener('signin', () => (element.hidden = false));
  return element;
}
