-- Schema version 2.

-- Hosts.

-- The last_seen of the host's agents that have not finished, or 0 if all have. NULL means the same
-- as last_seen.
ALTER TABLE _hosts ADD COLUMN running_seen INTEGER;

-- The runs of each host's agents, until a later run replaces them.
CREATE TABLE _runs (
    host_id INTEGER NOT NULL,
    run BLOB NOT NULL,
    start_ms INTEGER NOT NULL, -- the time that its stored batches span, in Unix milliseconds
    end_ms INTEGER NOT NULL,
    last_seen INTEGER NOT NULL, -- when its latest batch arrived
    is_whole_host INTEGER NOT NULL,
    is_finished INTEGER NOT NULL,
    PRIMARY KEY (host_id, run)
) WITHOUT ROWID;
CREATE TRIGGER _runs_go_with_their_host AFTER DELETE ON _hosts
BEGIN
    DELETE FROM _runs WHERE host_id = old.id;
END;

-- What is stored of each part of a recording; see schema/wire.md. Rows expire with _received.
CREATE TABLE _imported_parts (
    id INTEGER NOT NULL,
    host TEXT NOT NULL,
    host_alias TEXT NOT NULL, -- another host name that counts as the same, or ''
    checks BLOB NOT NULL,     -- a byte for each sample of the part, or 0 if it is not stored
    lost INTEGER NOT NULL,    -- the total, for a part that stands for losses
    time INTEGER NOT NULL,    -- when the row last changed
    PRIMARY KEY (id, host)    -- Ids are random, so WITHOUT ROWID would leave pages part empty.
);

-- (end of hosts)

-- Binaries and parked batches.

-- The best kind of file that the binary ever had: 2 for DWARF, 1 for symbols and 0 for neither. If
-- that file is lost, the stored frames keep its names until a file of the same kind arrives.
ALTER TABLE _binaries ADD COLUMN best_rank INTEGER NOT NULL DEFAULT 0;
-- The least size of the upload that was refused because it did not fit --max-size, or 0.
ALTER TABLE _binaries ADD COLUMN refused_bytes INTEGER NOT NULL DEFAULT 0;
-- 1 if its files were deleted to make room. They are not fetched until it is sampled again.
ALTER TABLE _binaries ADD COLUMN gave_up_files INTEGER NOT NULL DEFAULT 0;
-- A number that grows with each file that any binary gains. NULL stands for the row's id.
ALTER TABLE _binaries ADD COLUMN file_serial INTEGER;
-- The file's ctime, in nanoseconds, when its SHA-256 was last checked, or 0.
ALTER TABLE _files ADD COLUMN checked_ctime_ns INTEGER NOT NULL DEFAULT 0;

-- `status` counts these binaries, and a collector that starts stops waiting for them.
CREATE INDEX _binaries_awaited ON _binaries (id) WHERE state = 'pending' OR is_sought;
-- Retention and --max-size delete these binaries. What only an operator has added stays.
CREATE INDEX _binaries_unused ON _binaries (changed_at)
WHERE last_location = 0 AND (path != '' OR origin IS NULL OR origin NOT GLOB 'added *');
-- The files of these binaries may be deleted to make room for new ones.
CREATE INDEX _binaries_replaceable ON _binaries (last_location > 0)
WHERE origin NOT GLOB 'added *' AND path != '';
-- Peers poll for the binaries that have gained a file.
CREATE INDEX _binaries_by_serial ON _binaries (coalesce(file_serial, id)) WHERE origin IS NOT NULL;
-- These find the binaries that have a given file, and those that lack it.
CREATE INDEX _files_by_sha256 ON _files (sha256, size);
CREATE INDEX _files_by_crc ON _files (crc);
CREATE INDEX _needs_by_file ON _needs (id, crc);

-- What to add to _losses if a parked batch cannot be read back: its samples, and the losses that it
-- reports itself. Batches that release 1 parked have no rows here.
CREATE TABLE _parked_losses (
    run BLOB NOT NULL,
    sequence INTEGER NOT NULL,
    event TEXT NOT NULL,
    time INTEGER NOT NULL,
    reason TEXT NOT NULL,
    count INTEGER NOT NULL,
    hz INTEGER NOT NULL,
    PRIMARY KEY (run, sequence, event, time, reason)
) WITHOUT ROWID;
-- The batch's host, as a JSON object with the columns of _hosts; NULL if release 1 parked it.
ALTER TABLE _parked ADD COLUMN host TEXT;

-- (end of binaries)

-- Upkeep.

-- The time that the upkeep trusts, in at most one row. See collector/store/upkeep/clock_guard.c.
CREATE TABLE _clock (
    id INTEGER PRIMARY KEY,      -- always 1
    trusted_ms INTEGER NOT NULL, -- Unix milliseconds
    jump_ms INTEGER NOT NULL,    -- how far the system's clock was ahead of that, or 0
    waited_ms INTEGER NOT NULL,  -- for how long collectors have run with that jump
    boot_id TEXT,                -- the kernel's id of the boot in which the row was written
    uptime INTEGER NOT NULL      -- seconds since that boot
);

-- (end of upkeep)
