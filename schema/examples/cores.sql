-- How many cores does a function cost across the fleet?
--
-- A clock event's weight is in nanoseconds at any sampling rate. Dividing it by the time in which
-- any host was sampled gives the average number of busy cores. `total` includes callees.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS function, -- NULL lists the functions with the highest self cost.
           0 AS since,       -- unixepoch() - 3600 is the last hour.
           (SELECT event FROM coverage WHERE event GLOB '*-clock*'
            GROUP BY event ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), by_stack AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT stack_id, total(weight) AS weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
    GROUP BY stack_id
), covered AS MATERIALIZED (
    SELECT total(seconds) AS seconds
    FROM (SELECT max(watched) AS seconds FROM coverage
          WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
          GROUP BY time)
)
SELECT function, module,
       round(total(weight * is_leaf) / 1e9 / (SELECT seconds FROM covered), 3) AS self_cores,
       round(total(weight) / 1e9 / (SELECT seconds FROM covered), 3) AS total_cores,
       round(100 * total(weight) / (SELECT total(weight) FROM by_stack), 2) AS total_percent
FROM by_stack CROSS JOIN stack_functions USING (stack_id)
WHERE (SELECT function FROM parameters) IS NULL OR function = (SELECT function FROM parameters)
GROUP BY function, module
ORDER BY total(weight * is_leaf) DESC, total(weight) DESC, function
LIMIT 30;
