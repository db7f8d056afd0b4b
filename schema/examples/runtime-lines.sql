-- Which lines of a runtime's language, such as Python or Java, are hot?
--
-- `self` is the cost of a line while it is the innermost one of its language. That includes the
-- interpreter, C extensions and the kernel, and `spent_in` is the function that takes the most of
-- it. `total` also includes the runtime's functions that the line calls. The percentages are of the
-- samples that have a runtime's frames.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS language, -- Such as 'python'. NULL is all of them.
           '*' AS file,      -- '/srv/shop/*' charges each library's cost to the line that calls it.
           0 AS since,       -- unixepoch() - 3600 is the last hour.
           (SELECT event FROM coverage GROUP BY event HAVING sum(sampled) > 0
            ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), by_stack AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT stack_id, total(weight) AS weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
    GROUP BY stack_id
), lines AS MATERIALIZED ( -- A line counts once in a stack, even with recursion.
    SELECT stack_id, weight, language, function, file, line, min(depth) AS depth,
           coalesce(file, '') GLOB (SELECT file FROM parameters) AS is_wanted
    FROM by_stack CROSS JOIN stack_frames USING (stack_id)
    WHERE language = coalesce((SELECT language FROM parameters), language)
    GROUP BY stack_id, language, function, file, line
), by_leaf AS ( -- With min(), SQLite takes the other columns from the row that has the minimum.
    SELECT language, function, file, line, leaf, total(weight) AS weight
    FROM (SELECT *, min(depth) FROM lines WHERE is_wanted GROUP BY stack_id)
    CROSS JOIN stacks USING (stack_id)
    GROUP BY language, function, file, line, leaf
), costs AS (
    SELECT language, function, file, line, total(weight) AS self, 0 AS total, leaf, max(weight)
    FROM by_leaf GROUP BY language, function, file, line
    UNION ALL
    SELECT language, function, file, line, 0, weight, NULL, NULL FROM lines WHERE is_wanted
), whole AS MATERIALIZED (
    SELECT total(weight) AS weight FROM by_stack WHERE stack_id IN (SELECT stack_id FROM lines)
)
SELECT language, function, file, line,
       round(100 * total(self) / (SELECT weight FROM whole), 2) AS self_percent,
       round(100 * total(total) / (SELECT weight FROM whole), 2) AS total_percent,
       max(leaf) AS spent_in
FROM costs
GROUP BY language, function, file, line
ORDER BY total(self) DESC, total(total) DESC, function, file, line
LIMIT 30;
