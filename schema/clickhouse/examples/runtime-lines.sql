-- Which lines of Python, Ruby or PHP are hot?
--
-- The samples in which each line was the innermost one of a runtime. That includes what the
-- interpreter, C extensions and the kernel did for it.
SELECT place.1 AS language, place.2 AS function, place.3 AS file, place.4 AS line,
       sum(n) AS sampled, round(sum(stack_weight) / 1e9, 1) AS cpu_seconds
FROM (SELECT stack_id, sum(count) AS n, sum(weight) AS stack_weight
      FROM samples WHERE event = 'cpu-clock' GROUP BY stack_id) AS sums
ANY LEFT JOIN (SELECT stack_id,
                      argMin((ifNull(language, ''), function, ifNull(file, ''), ifNull(line, 0)),
                             depth) AS place
               FROM stack_frames WHERE language IS NOT NULL GROUP BY stack_id) AS innermost
USING (stack_id)
WHERE place.1 != ''
GROUP BY place
ORDER BY cpu_seconds DESC, function, line
LIMIT 30
