-- Which lines are hot?
--
-- The samples that were taken at each line itself, and not in what it calls.
SELECT function, file, line, sum(n) AS sampled, round(sum(stack_weight) / 1e9, 1) AS cpu_seconds
FROM (SELECT stack_id, sum(count) AS n, sum(weight) AS stack_weight
      FROM samples WHERE event = 'cpu-clock' GROUP BY stack_id) AS sums
ANY LEFT JOIN (SELECT stack_id, function, file, line FROM stack_frames WHERE depth = 0) AS leaves
USING (stack_id)
WHERE line IS NOT NULL
GROUP BY function, file, line
ORDER BY cpu_seconds DESC, function, line
LIMIT 30
