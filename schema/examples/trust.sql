-- Can these stacks be trusted?
--
-- Splits each event's weight, in percent, by how the stacks end. `complete` stacks reached the
-- outermost frame. `stitched` stacks took their outer part from an earlier sample. `unverified`
-- stacks were walked by the kernel or the CPU. All others are missing their outer callers.
-- `lost_percent` is the share of the samples taken that never arrived, and so are in no sum.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS host, -- NULL is all of them.
           0 AS since    -- unixepoch() - 3600 is the last hour.
), by_stack AS MATERIALIZED (
    SELECT event, stack_id, sum(count) AS count, total(weight) AS weight FROM samples
    WHERE time >= (SELECT since FROM parameters)
      AND ((SELECT host FROM parameters) IS NULL OR host = (SELECT host FROM parameters))
    GROUP BY stack_id, event
), facts AS (
    SELECT event, count, 0 AS lost, weight, ending FROM by_stack CROSS JOIN stacks USING (stack_id)
    UNION ALL
    SELECT event, 0, count, 0, NULL FROM losses
    WHERE time >= (SELECT since FROM parameters)
      AND ((SELECT host FROM parameters) IS NULL OR host = (SELECT host FROM parameters))
)
SELECT event, sum(count) AS samples,
       round(100 * total(lost) / total(count + lost), 2) AS lost_percent,
       round(100 * total(weight * (ending = 'complete')) / total(weight), 2) AS complete,
       round(100 * total(weight * (ending = 'stitched')) / total(weight), 2) AS stitched,
       round(100 * total(weight * (ending = 'unverified')) / total(weight), 2) AS unverified,
       round(100 * total(weight * (ending = 'truncated')) / total(weight), 2) AS truncated,
       round(100 * total(weight * (ending = 'no_binary')) / total(weight), 2) AS no_binary,
       round(100 * total(weight * (ending NOT IN ('complete', 'stitched', 'unverified', 'truncated',
                                                  'no_binary'))) / total(weight), 2) AS other
FROM facts
GROUP BY event
ORDER BY samples DESC, event;
