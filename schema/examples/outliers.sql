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
), by_stack AS MATERIALIZED (
    SELECT host, stack_id, sum(count) AS count, total(weight) AS weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
      AND ((SELECT service FROM parameters) IS NULL OR service = (SELECT service FROM parameters))
    GROUP BY stack_id, host
), covered AS MATERIALIZED (
    SELECT host, total(watched) AS seconds FROM coverage
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
    GROUP BY host
), loads AS MATERIALIZED (
    SELECT host, count, weight, weight / seconds AS rate
    FROM (SELECT host, sum(count) AS count, total(weight) AS weight FROM by_stack GROUP BY host)
    JOIN covered USING (host)
), fleet AS MATERIALIZED (
    SELECT hosts, avg(rate) AS median
    FROM (SELECT rate, row_number() OVER (ORDER BY rate) AS place, count(*) OVER () AS hosts
          FROM loads)
    WHERE place IN ((hosts + 1) / 2, hosts / 2 + 1)
), shares AS (
    SELECT host, leaf, 100 * total(s.weight) / loads.weight AS percent
    FROM by_stack s CROSS JOIN stacks USING (stack_id) JOIN loads USING (host)
    GROUP BY host, leaf
), compared AS (
    SELECT host, leaf, percent,
           (total(percent) OVER (PARTITION BY leaf) - percent) / (hosts - 1) AS usual
    FROM shares, fleet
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
