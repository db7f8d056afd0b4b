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
    WHERE (SELECT since FROM parameters) > 0
      AND time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
    GROUP BY stack_id
), costs AS MATERIALIZED ( -- For all stored data, the collector has the sums ready.
    SELECT function, module, self_weight AS self, total_weight AS total FROM hot_functions
    WHERE (SELECT since FROM parameters) <= 0 AND event = (SELECT event FROM parameters)
    UNION ALL
    SELECT function, module, total(weight * is_leaf), total(weight)
    FROM by_stack CROSS JOIN stack_functions USING (stack_id)
    WHERE (SELECT function FROM parameters) IS NULL OR function = (SELECT function FROM parameters)
    GROUP BY function, module
), whole AS MATERIALIZED (
    SELECT iif(since > 0, (SELECT total(weight) FROM by_stack), (SELECT total(self) FROM costs))
           AS weight
    FROM parameters
), covered AS MATERIALIZED (
    SELECT total(seconds) AS seconds
    FROM (SELECT max(watched) AS seconds FROM coverage
          WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
          GROUP BY time)
)
SELECT function, module,
       round(self / 1e9 / (SELECT seconds FROM covered), 3) AS self_cores,
       round(total / 1e9 / (SELECT seconds FROM covered), 3) AS total_cores,
       round(100.0 * total / (SELECT weight FROM whole), 2) AS total_percent
FROM costs
WHERE (SELECT function FROM parameters) IS NULL OR function = (SELECT function FROM parameters)
ORDER BY self DESC, total DESC, function, module
LIMIT 30;
