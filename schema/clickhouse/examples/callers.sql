-- Who calls a function?
--
-- Each stack counts once, for the caller of its innermost call. Change `malloc` to another name.
SELECT event, caller, sum(n) AS sampled, sum(stack_weight) AS total_weight
FROM (SELECT stack_id, event, sum(count) AS n, sum(weight) AS stack_weight
      FROM samples GROUP BY stack_id, event) AS sums
ANY LEFT JOIN (SELECT stack_id, names[indexOf(names, 'malloc') + 1] AS caller
               FROM (SELECT stack_id, arraySort((name, rank) -> rank, groupArray(function),
                                                groupArray(depth)) AS names
                     FROM stack_frames GROUP BY stack_id)
               WHERE has(names, 'malloc')) AS calls USING (stack_id)
WHERE caller != ''
GROUP BY event, caller
ORDER BY total_weight DESC, event, caller
LIMIT 30
