-- Why is latency high while the CPU is idle?
--
-- This needs agents that run with `-e offcpu`. `threads` is the average number of threads waiting
-- at one place: blocked (`sleep`), for a disk (`io`) or for a CPU (`runnable`). `waits_in` is the
-- innermost function outside the kernel. `called_from` is its nearest caller in another module,
-- which usually skips the C library. Idle workers wait too, so look for places on a request's path.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS service, -- NULL is all of them.
           0 AS since       -- unixepoch() - 3600 is the last hour.
), by_stack AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT stack_id, comm, state, total(weight) AS weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND state IS NOT NULL
      AND ((SELECT service FROM parameters) IS NULL OR service = (SELECT service FROM parameters))
    GROUP BY stack_id, comm, state
), covered AS MATERIALIZED (
    SELECT total(seconds) AS seconds
    FROM (SELECT max(watched) AS seconds FROM coverage
          WHERE time >= (SELECT since FROM parameters) AND event GLOB 'offcpu*'
          GROUP BY time)
), innermost AS MATERIALIZED ( -- SQLite takes the other columns from the row that has the min().
    SELECT stack_id, min(depth) AS depth, function, module
    FROM (SELECT DISTINCT stack_id FROM by_stack) CROSS JOIN stack_frames USING (stack_id)
    WHERE kind != 'kernel' GROUP BY stack_id
), places AS MATERIALIZED (
    SELECT stack_id, function AS waits_in,
           (SELECT function FROM stack_frames f
            WHERE f.stack_id = i.stack_id AND f.depth > i.depth AND f.module != i.module
            ORDER BY f.depth) AS called_from
    FROM innermost i
)
SELECT comm, state, coalesce(waits_in, '[kernel]') AS waits_in, called_from,
       round(total(weight) / 1e9 / (SELECT seconds FROM covered), 3) AS threads,
       round(100 * total(weight) / (SELECT total(weight) FROM by_stack), 2) AS percent
FROM by_stack LEFT JOIN places USING (stack_id)
GROUP BY comm, state, places.waits_in, called_from
ORDER BY total(weight) DESC, comm, state
LIMIT 30;
