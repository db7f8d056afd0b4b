-- Schema version 2.

-- Hosts.

-- (end of hosts)

-- Binaries and parked batches.

-- (end of binaries)

-- Upkeep.

-- (end of upkeep)
