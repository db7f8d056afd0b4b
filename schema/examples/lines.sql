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
), leaves AS MATERIALIZED ( -- `leaf` is cheap, because it needs only one frame.
    SELECT leaf, total(weight) AS self, max(weight) AS heaviest_stack
    FROM by_stack CROSS JOIN stacks USING (stack_id) GROUP BY leaf
), cutoff AS MATERIALIZED ( -- At least 30 lines cost this much, so lighter functions are not shown.
    SELECT heaviest_stack AS weight FROM leaves ORDER BY 1 DESC LIMIT 1 OFFSET 29
), by_line AS ( -- A line counts once in a stack, even with recursion.
    SELECT function, file, line, weight, min(depth) = 0 AS is_leaf
    FROM by_stack CROSS JOIN stack_frames USING (stack_id)
    WHERE CASE WHEN (SELECT function FROM parameters) IS NOT NULL
               THEN function = (SELECT function FROM parameters)
               WHEN (SELECT weight FROM cutoff) > 0
               THEN function IN (SELECT leaf FROM leaves, cutoff WHERE self >= cutoff.weight)
               ELSE true END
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
