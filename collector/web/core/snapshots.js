// Keeps all the reports on a live page to one snapshot of the store, which
// collector/profile/snapshot.h explains. Views need not know of it.

// After this many snapshots in a row have been spoilt, the page keeps only to the range of time,
// and says so.
const MAX_SPOILT_SNAPSHOTS = 3;

/**
 * @typedef {{snapshot: string, time: number, end: number}} TakenSnapshot
 * @typedef {{headers: Headers, summary: Summary, content: Blob}} Download
 */

/** The server answered that the samples under a snapshot have changed. */
class SnapshotChanged extends Error {}

/** One snapshot, and what the page has read from it. */
class PageSnapshot {
  /** @param {number} spoiltBefore How many were spoilt since the user last did something. */
  constructor(spoiltBefore) {
    this.isReplacement = spoiltBefore > 0;
    this.isChecked = spoiltBefore < MAX_SPOILT_SNAPSHOTS;
    /** @type {Promise<TakenSnapshot> | null} */
    this.taken = null;
    /** @type {Map<string, string>} */
    this.digests = new Map();
    /** @type {Promise<unknown>} Settles when all the panels in view have their new answers. */
    this.redrawn = Promise.resolve();
  }

  /**
   * Throws if a result has read other data than an earlier one of the same selection.
   * @param {Summary} summary
   */
  compareDigests({ digests = {} }) {
    for (const [selection, digest] of Object.entries(digests)) {
      if ((this.digests.get(selection) ?? digest) !== digest) throw new SnapshotChanged();
      this.digests.set(selection, digest);
    }
  }
}

/** The page's current snapshot. Refresh replaces it, and so does a change to what it holds. */
class Snapshots {
  /** @param {() => Promise<TakenSnapshot>} take */
  constructor(take) {
    this.take = take;
    this.current = new PageSnapshot(0);
    this.spoilt = 0;
    /** @type {Promise<unknown>[] | null} The requests of the redraw that is being started. */
    this.redrawing = null;
    /** Makes every panel in view query again. */
    this.onRedraw = () => {};
    /** @type {(snapshot: PageSnapshot, taken: TakenSnapshot) => void} */
    this.onShown = () => {};
  }

  /** Takes a new snapshot. The panels get their answers together, so they change at one moment. */
  renew(spoilt = 0) {
    this.spoilt = spoilt;
    this.current = new PageSnapshot(spoilt);
    this.redrawing = [];
    this.onRedraw();
    this.current.redrawn = Promise.allSettled(this.redrawing);
    this.redrawing = null;
  }

  /** Starts counting anew, and returns whether the page should try a checked snapshot again. */
  noteUserAction() {
    this.spoilt = 0;
    return !this.current.isChecked;
  }

  /**
   * Sends a request until its answer is from the snapshot that the page shows.
   * @param {(snapshot: string) => Promise<Download>} send
   */
  async read(send) {
    for (;;) {
      const snapshot = this.current;
      const request = this.readFrom(snapshot, send);
      this.redrawing?.push(request);
      try {
        const { taken, download } = await request;
        await snapshot.redrawn;
        if (snapshot !== this.current) continue;
        this.onShown(snapshot, taken);
        return download;
      } catch (error) {
        if (!(error instanceof SnapshotChanged)) throw error;
        if (snapshot === this.current) this.renew(this.spoilt + 1);
      }
    }
  }

  /**
   * @param {PageSnapshot} snapshot
   * @param {(snapshot: string) => Promise<Download>} send
   */
  async readFrom(snapshot, send) {
    snapshot.taken =
      snapshot.taken ??
      this.take().catch((error) => {
        snapshot.taken = null;
        throw error;
      });
    const taken = await snapshot.taken;
    const download = await send(snapshot.isChecked ? taken.snapshot : `${taken.time}-${taken.end}`);
    snapshot.compareDigests(download.summary);
    return { taken, download };
  }
}
