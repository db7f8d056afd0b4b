-- Why is latency high while the CPU is idle?
--
-- This needs agents that run with `-e offcpu`. `threads` is the average number of threads waiting
-- at one place: blocked (`sleep`), for a disk (`io`) or for a CPU (`runnable`). `waits_in` is the
-- innermost function outside the kernel. `called_from` is its nearest caller in another module,
-- which usually skips the C library. In Python, Ruby and the like, they are the innermost function
-- of that language and its nearest caller in another file. Idle workers wait too, so look for places
-- on a request's path.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS service, -- NULL is all of them.
           0 AS since       -- unixepoch() - 3600 is the last hour.
), by_stack AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT stack_id, comm, state, total(weight) AS weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND state IS NOT NULL
      AND ((SELECT service FROM parameters) IS NULL OR service = (SELECT service FROM parameters))
    GROUP BY stack_id, comm, state
), covered AS MATERIALIZED ( -- Spans overlap, so each adds only what is beyond the earlier ones.
    SELECT total(max(end_time - max(start_time, first_time, coalesce(reached, 0)), 0)) AS seconds
    FROM (SELECT min(time) AS first_time FROM coverage WHERE time >= (SELECT since FROM parameters)),
         (SELECT start_time, end_time, max(end_time) OVER earlier AS reached
          FROM spans WHERE event GLOB 'offcpu*'
          WINDOW earlier AS (ORDER BY start_time ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING))
), waits AS MATERIALIZED (
    SELECT stack_id, comm, state, weight, user_leaf AS waits_in
    FROM by_stack CROSS JOIN stacks USING (stack_id)
), ranked AS MATERIALIZED (
    SELECT waits_in, total(weight) AS weight, max(weight) AS heaviest_stack
    FROM waits GROUP BY comm, state, waits_in
), cutoff AS MATERIALIZED ( -- At least 30 places weigh this much, so lighter ones are not shown.
    SELECT heaviest_stack AS weight FROM ranked ORDER BY 1 DESC LIMIT 1 OFFSET 29
), places AS MATERIALIZED (
    SELECT comm, state, weight, waits_in,
           (SELECT (SELECT function FROM stack_frames f
                    WHERE f.stack_id = w.stack_id AND f.depth > i.depth
                      AND iif(i.language IS NULL, f.module != i.module,
                              f.language NOT NULL AND f.file IS NOT i.file)
                    ORDER BY f.depth)
            FROM (SELECT depth, module, file, language FROM stack_frames
                  WHERE stack_id = w.stack_id AND function = waits_in AND kind != 'kernel'
                  ORDER BY language IS NULL, depth LIMIT 1) i)
           AS called_from
    FROM waits w
    WHERE waits_in IS NULL
       OR waits_in IN (SELECT waits_in FROM ranked
                       WHERE weight >= (SELECT total(weight) FROM cutoff))
)
SELECT comm, state, coalesce(waits_in, '[kernel]') AS waits_in, called_from,
       round(total(weight) / 1e9 / (SELECT seconds FROM covered), 3) AS threads,
       round(100 * total(weight) / (SELECT total(weight) FROM by_stack), 2) AS percent
FROM places
GROUP BY comm, state, places.waits_in, called_from
ORDER BY total(weight) DESC, comm, state
LIMIT 30;
