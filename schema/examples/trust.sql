-- Can these stacks be trusted?
--
-- Splits each event's weight, in percent, by how the stacks end. `complete` stacks reached the
-- outermost frame. `stitched` stacks took their outer part from an earlier sample. `unverified`
-- stacks were walked by the kernel or the CPU. All others are missing their outer callers.
-- `lost_percent` is the share of the samples taken that never arrived, and so are in no sum.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS host, -- NULL is all of them.
           0 AS since    -- unixepoch() - 3600 is the last hour.
), selected AS NOT MATERIALIZED (
    SELECT event, stack_id, count, weight FROM samples
    WHERE time >= (SELECT since FROM parameters)
      AND ((SELECT host FROM parameters) IS NULL OR host = (SELECT host FROM parameters))
), usual AS MATERIALIZED ( -- Most stacks end in the same way, so only the others are looked up.
    SELECT ending FROM (SELECT ending FROM stacks LIMIT 1000)
    GROUP BY ending ORDER BY count(*) DESC LIMIT 1
), unusual AS MATERIALIZED (
    SELECT event, stack_id, total(weight) AS weight FROM selected
    WHERE stack_id IN (SELECT stack_id FROM stacks WHERE ending != (SELECT ending FROM usual))
    GROUP BY stack_id, event
), rest AS MATERIALIZED ( -- A scan for each event is quicker than GROUP BY, which sorts the rows.
    SELECT event, (SELECT sum(count) FROM selected WHERE event = e.event) AS count,
           (SELECT total(weight) FROM selected WHERE event = e.event)
           - (SELECT total(weight) FROM unusual WHERE event = e.event) AS weight
    FROM events e
), facts AS (
    SELECT event, count, 0 AS lost, weight, ending FROM rest, usual WHERE count IS NOT NULL
    UNION ALL
    SELECT event, 0, 0, weight, ending FROM unusual CROSS JOIN stacks USING (stack_id)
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
