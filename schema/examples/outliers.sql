-- Which hosts are outliers?
--
-- Shows each host's load relative to the median host, and the function whose self share on that
-- host most exceeds its average share on the others. The largest excess comes first. Hosts that do
-- different jobs all look unusual, so set `service`.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS service,      -- NULL is all of them.
           100 AS least_samples, -- Hosts with fewer are mostly noise, and go last.
           0 AS since,           -- unixepoch() - 3600 is the last hour.
           (SELECT event FROM coverage GROUP BY event HAVING sum(sampled) > 0
            ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), selected AS NOT MATERIALIZED (
    SELECT host, stack_id, count, weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
      AND ((SELECT service FROM parameters) IS NULL OR service = (SELECT service FROM parameters))
), leaves AS MATERIALIZED ( -- Look up each stack once, and not once for each row.
    SELECT stack_id, leaf FROM stacks WHERE stack_id IN (SELECT stack_id FROM selected)
), by_leaf AS MATERIALIZED (
    SELECT host, leaf, sum(count) AS count, total(weight) AS weight
    FROM selected CROSS JOIN leaves USING (stack_id) GROUP BY host, leaf
), covered AS MATERIALIZED (
    SELECT host, total(watched) AS seconds FROM coverage
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
    GROUP BY host
), loads AS MATERIALIZED (
    SELECT host, count, weight, weight / seconds AS rate
    FROM (SELECT host, sum(count) AS count, total(weight) AS weight FROM by_leaf GROUP BY host)
    JOIN covered USING (host)
), fleet AS MATERIALIZED (
    SELECT hosts, avg(rate) AS median
    FROM (SELECT rate, row_number() OVER (ORDER BY rate) AS place, count(*) OVER () AS hosts
          FROM loads)
    WHERE place IN ((hosts + 1) / 2, hosts / 2 + 1)
), shares AS NOT MATERIALIZED (
    SELECT host, leaf, 100 * s.weight / loads.weight AS percent
    FROM by_leaf s CROSS JOIN loads USING (host)
), sums AS MATERIALIZED (
    SELECT leaf, total(percent) AS on_all_hosts FROM shares GROUP BY leaf
), compared AS (
    SELECT host, leaf, percent, (on_all_hosts - percent) / (hosts - 1) AS usual
    FROM fleet, shares CROSS JOIN sums USING (leaf)
), oddest AS ( -- SQLite takes the other columns from the row that has the max().
    SELECT host, leaf, percent, usual, max(percent - coalesce(usual, 0)) AS excess
    FROM compared GROUP BY host
)
SELECT host,
       iif(event GLOB '*-clock*' OR event GLOB 'offcpu*', round(rate / 1e9, 3), NULL) AS cores,
       round(rate / median, 2) AS times_median,
       leaf AS function,
       round(percent, 2) AS percent,
       round(usual, 2) AS usual_percent,
       count AS samples
FROM oddest JOIN loads USING (host), fleet, parameters
ORDER BY count >= least_samples DESC, round(excess, 2) DESC, rate DESC, host
LIMIT 30;
