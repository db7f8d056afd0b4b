-- Which hosts are outliers?
--
-- Shows each host's load relative to the median host, and the function whose self share on that
-- host most exceeds its average share on the others. The largest excess comes first, and a host
-- that lacks half of the median load or more counts that as its excess. A stripped binary has other
-- names for the same code, so what a host lacks of the others' functions is taken off the excess of
-- its unnamed ones. Hosts that do different jobs all look unusual, so set `service`.
WITH parameters AS MATERIALIZED (
    SELECT NULL AS service,      -- NULL is all of them.
           100 AS least_samples, -- With fewer, a host's shares are mostly noise.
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
), sampled AS MATERIALIZED (
    SELECT host, sum(count) AS count, total(weight) AS weight FROM by_leaf GROUP BY host
), loads AS MATERIALIZED ( -- A host whose program hangs has no samples, or only earlier ones.
    SELECT host, seconds, coalesce(count, 0) AS count, weight, coalesce(weight, 0) / seconds AS rate
    FROM covered LEFT JOIN sampled USING (host), parameters
    WHERE seconds > 0 AND (count NOT NULL OR service IS NULL OR host IN (
        SELECT host FROM samples
        WHERE time BETWEEN (SELECT since - 3600 FROM parameters) AND (SELECT since FROM parameters)
          AND service = (SELECT service FROM parameters)))
), fleet AS MATERIALIZED (
    SELECT hosts, avg(rate) AS median, avg(count / seconds) AS samples_a_second
    FROM (SELECT *, row_number() OVER (ORDER BY rate) AS place, count(*) OVER () AS hosts
          FROM loads WHERE count > 0)
    WHERE place IN ((hosts + 1) / 2, hosts / 2 + 1)
), shares AS MATERIALIZED (
    SELECT host, leaf, 100 * s.weight / loads.weight AS percent, leaf GLOB '*+0x*' AS is_unnamed
    FROM by_leaf s CROSS JOIN loads USING (host)
), sums AS MATERIALIZED (
    SELECT leaf, total(percent) AS on_all_hosts, count(*) AS holders FROM shares GROUP BY leaf
), lacking AS MATERIALIZED ( -- The other hosts' mean share in the functions that a host lacks.
    SELECT host, (100 * hosts - total(on_all_hosts)) / max(hosts - 1, 1) AS of_all,
           ((SELECT total(percent * is_unnamed) FROM shares) - total(on_all_hosts * is_unnamed))
           / max(hosts - 1, 1) AS of_unnamed
    FROM fleet, shares CROSS JOIN sums USING (leaf) GROUP BY host
), compared AS (
    SELECT host, leaf, percent, (on_all_hosts - percent) / (hosts - 1) AS usual,
           iif(is_unnamed, iif(holders * 2 > hosts, 0, of_all), percent * of_unnamed / 100)
           AS other_names
    FROM fleet, shares CROSS JOIN sums USING (leaf) CROSS JOIN lacking USING (host)
), oddest AS ( -- SQLite takes the other columns from the row that has the max().
    SELECT host, leaf, percent, usual, max(percent - coalesce(usual, 0) - other_names) AS excess
    FROM compared GROUP BY host
)
SELECT host,
       iif(unit = 'nanoseconds', round(rate / 1e9, 3), NULL) AS cores, -- For offcpu, threads.
       round(rate / median, 2) AS times_median,
       leaf AS function,
       round(percent, 2) AS percent,
       round(usual, 2) AS usual_percent,
       count AS samples
FROM loads LEFT JOIN oddest USING (host), fleet, parameters JOIN events USING (event)
ORDER BY max(iif(count >= least_samples, round(excess, 2), -100),
             iif(rate <= median / 2 AND seconds * samples_a_second >= least_samples,
                 100 * (1 - rate / median), -100)) DESC,
         round(excess, 2) DESC, rate DESC, host
LIMIT 30;
