-- Who calls malloc?
--
-- Splits a function's cost, including its callees, among its callers. If the function is recursive,
-- only the outermost call counts, so `share` adds up to 100. `percent` is relative to the weight of
-- all samples.
WITH parameters AS MATERIALIZED (
    SELECT 'malloc' AS function,
           0 AS since, -- unixepoch() - 3600 is the last hour.
           (SELECT event FROM coverage GROUP BY event HAVING sum(sampled) > 0
            ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), by_stack AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT stack_id, sum(count) AS count, total(weight) AS weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
    GROUP BY stack_id
), calls AS MATERIALIZED (
    SELECT stack_id, count, weight,
           (SELECT max(depth) FROM stack_frames f
            WHERE f.stack_id = s.stack_id AND f.function = (SELECT function FROM parameters))
           + 1 AS depth
    FROM by_stack s
), callers AS (
    SELECT count, weight,
           (SELECT json_array(function, module, file, line) FROM stack_frames f
            WHERE f.stack_id = c.stack_id AND f.depth = c.depth) AS frame
    FROM calls c WHERE depth IS NOT NULL
)
SELECT coalesce(frame ->> 0, '[root]') AS caller, -- The stack begins, or was cut, at the function.
       frame ->> 1 AS module,
       frame ->> 2 AS file,
       frame ->> 3 AS line,
       round(100 * total(weight) / total(total(weight)) OVER (), 2) AS share,
       round(100 * total(weight) / (SELECT total(weight) FROM by_stack), 2) AS percent,
       sum(count) AS samples
FROM callers
GROUP BY frame
ORDER BY total(weight) DESC, caller
LIMIT 30;
