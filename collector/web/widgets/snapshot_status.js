/** Says which moment the page shows, and why if that changed without a press of Refresh. */
class SnapshotStatus {
  constructor() {
    this.time = h('span', { class: 'caption', id: 'as-of' });
    this.notice = h('p', { class: 'notice', role: 'status', hidden: true });
    /** @type {PageSnapshot | null} */
    this.shown = null;
  }

  /**
   * @param {PageSnapshot} snapshot
   * @param {TakenSnapshot} taken
   */
  show(snapshot, { time, end }) {
    if (snapshot === this.shown) return;
    this.shown = snapshot;
    fill(this.time, `As of ${formatTime(end).slice(11)}`);
    this.time.title =
      `The page shows what was stored at ${formatTime(time)}` +
      (end < time ? ', up to the time that all running agents had sent.' : '.');
    this.notice.hidden = !snapshot.isReplacement;
    fill(
      this.notice,
      snapshot.isChecked
        ? 'Stored samples or their names have changed, so the whole page was refreshed.'
        : 'Late samples or debuginfo keep arriving, so the numbers on this page may not agree ' +
            'with each other. Press Refresh to try again.',
    );
  }

  /** The notice of a refresh is about the last step only. */
  dismiss() {
    this.notice.hidden = true;
  }
}
