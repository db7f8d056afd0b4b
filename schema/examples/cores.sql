-- How many cores does a function cost across the fleet?
--
-- A clock event's weight is in nanoseconds at any sampling rate. Dividing it by the time in which
-- any host was sampled gives the average number of busy cores. With a label, only the time in which
-- that label existed counts. `total` includes callees.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS function, -- NULL lists the functions with the highest self cost.
           0 AS since,       -- unixepoch() - 3600 is the last hour.
           NULL AS label,    -- A key, such as 'version'. NULL selects all samples.
           NULL AS value,    -- That label's value, such as '2'.
           (SELECT event FROM coverage WHERE event GLOB '*-clock*'
            GROUP BY event ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), selection AS MATERIALIZED (
    SELECT since <= 0 AND label IS NULL AS is_all, '$."' || label || '"' AS path,
           CAST(value AS TEXT) AS value,
           (SELECT min(time) FROM coverage WHERE time >= since) AS first_time
    FROM parameters
), by_stack AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT stack_id, total(weight) AS weight FROM samples
    WHERE NOT (SELECT is_all FROM selection)
      AND time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
      AND labels ->> (SELECT path FROM selection) IS (SELECT value FROM selection)
    GROUP BY stack_id
), costs AS MATERIALIZED ( -- For all stored data, the collector has the sums ready.
    SELECT function, module, self_weight AS self, total_weight AS total FROM hot_functions
    WHERE (SELECT is_all FROM selection) AND event = (SELECT event FROM parameters)
    UNION ALL
    SELECT function, module, total(weight * is_leaf), total(weight)
    FROM by_stack CROSS JOIN stack_functions USING (stack_id)
    WHERE (SELECT function FROM parameters) IS NULL OR function = (SELECT function FROM parameters)
    GROUP BY function, module
), whole AS MATERIALIZED (
    SELECT iif(is_all, (SELECT total(self) FROM costs), (SELECT total(weight) FROM by_stack))
           AS weight
    FROM selection
), covered AS MATERIALIZED ( -- Spans overlap, so each adds only what is beyond the earlier ones.
    SELECT total(max(end_time - max(start_time, first_time, coalesce(reached, 0)), 0)) AS seconds
    FROM (SELECT start_time, end_time, first_time, max(end_time) OVER earlier AS reached
          FROM selection, spans
          WHERE event = (SELECT event FROM parameters) AND labels ->> path IS value
          WINDOW earlier AS (ORDER BY start_time ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING))
)
SELECT function, module,
       round(self / 1e9 / (SELECT seconds FROM covered), 3) AS self_cores,
       round(total / 1e9 / (SELECT seconds FROM covered), 3) AS total_cores,
       round(100.0 * total / (SELECT weight FROM whole), 2) AS total_percent
FROM costs
WHERE (SELECT function FROM parameters) IS NULL OR function = (SELECT function FROM parameters)
ORDER BY self DESC, total DESC, function, module
LIMIT 30;
