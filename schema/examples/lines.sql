-- Which lines are hot?
--
-- `self` is the cost of the line itself. `total` includes what the line calls, inlined or not.
-- Code without debuginfo has no lines, so it gets one row for each function.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS function, -- NULL is all of them.
           0 AS since,       -- unixepoch() - 3600 is the last hour.
           (SELECT event FROM coverage GROUP BY event HAVING sum(sampled) > 0
            ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), by_stack AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT stack_id, total(weight) AS weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
    GROUP BY stack_id
), by_line AS ( -- A line counts once in a stack, even with recursion.
    SELECT function, file, line, weight, min(depth) = 0 AS is_leaf
    FROM by_stack CROSS JOIN stack_frames USING (stack_id)
    WHERE (SELECT function FROM parameters) IS NULL OR function = (SELECT function FROM parameters)
    GROUP BY stack_id, function, file, line
)
SELECT function, file, line,
       round(100 * total(weight * is_leaf) / (SELECT total(weight) FROM by_stack), 2)
           AS self_percent,
       round(100 * total(weight) / (SELECT total(weight) FROM by_stack), 2) AS total_percent
FROM by_line
GROUP BY function, file, line
ORDER BY total(weight * is_leaf) DESC, total(weight) DESC, function, line
LIMIT 30;
