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
