-- When did a function's cost change?
--
-- Fits a single step to the function's cost over time, including its callees, by least squares.
-- Some moment always fits best, so check whether `before` and `after` differ by enough to matter.
-- Time in which no agent was sampling is left out.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS function, -- NULL picks the function with the highest self cost.
           0 AS since,       -- unixepoch() - 3600 is the last hour.
           (SELECT event FROM coverage GROUP BY event HAVING sum(sampled) > 0
            ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), selected AS NOT MATERIALIZED (
    SELECT time, stack_id, weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
), by_stack AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT stack_id, total(weight) AS weight FROM selected GROUP BY stack_id
), target AS MATERIALIZED (
    SELECT coalesce(function, (SELECT leaf FROM by_stack CROSS JOIN stacks USING (stack_id)
                               GROUP BY leaf ORDER BY total(weight) DESC)) AS function,
           unit = 'nanoseconds' AS is_clock, event
    FROM parameters JOIN events USING (event)
), matching AS MATERIALIZED ( -- `leaf` is cheap, and spares looking at the frames.
    SELECT stack_id FROM target, by_stack CROSS JOIN stacks s USING (stack_id)
    WHERE leaf = target.function
       OR EXISTS (SELECT 1 FROM stack_frames f
                  WHERE f.stack_id = s.stack_id AND f.function = target.function)
), costs AS MATERIALIZED (
    SELECT time, total(weight) AS weight FROM selected WHERE stack_id IN matching GROUP BY time
), covered AS ( -- During a rollup, a wide and a narrow bucket can start at the same time.
    SELECT time, total(seconds) AS seconds
    FROM (SELECT time, max(watched) AS seconds FROM coverage
          WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
          GROUP BY time, duration)
    GROUP BY time
), splits AS ( -- Buckets are weighted by their length, since rollups make the old ones longer.
    SELECT time,
           total(seconds) OVER earlier AS seconds_before,
           total(seconds) OVER () - total(seconds) OVER earlier AS seconds_after,
           total(weight) OVER earlier AS weight_before,
           total(weight) OVER () - total(weight) OVER earlier AS weight_after
    FROM covered LEFT JOIN costs USING (time)
    WINDOW earlier AS (ORDER BY time ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
), levels AS (
    SELECT *, weight_before / seconds_before AS before, weight_after / seconds_after AS after
    FROM splits WHERE seconds_before > 0
)
SELECT function, time, datetime(time, 'unixepoch') AS utc,
       round(before / iif(is_clock, 1e9, 1), 3) AS before,
       round(after / iif(is_clock, 1e9, 1), 3) AS after,
       iif(is_clock, iif(event GLOB 'offcpu*', 'threads', 'cores'), event || ' a second') AS unit
FROM levels, target
WHERE levels.before + levels.after > 0
ORDER BY (levels.after - levels.before) * (levels.after - levels.before)
         * seconds_before * seconds_after DESC, time
LIMIT 1;
