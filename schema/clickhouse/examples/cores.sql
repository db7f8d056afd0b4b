-- How many cores does a function cost across the fleet?
--
-- A clock's weight is nanoseconds whatever the sampling rate, so weight over the time in which any
-- host was watched is the average number of busy cores. `total` includes what the function calls.
SELECT function, module, round(self_weight / 1e9 / seconds, 3) AS self_cores,
       round(total_weight / 1e9 / seconds, 3) AS total_cores
FROM (SELECT * FROM hot_functions WHERE event = 'cpu-clock') AS costs
ANY LEFT JOIN (SELECT event, sum(longest) AS seconds
               FROM (SELECT event, max(watched) AS longest FROM coverage GROUP BY event, time)
               GROUP BY event) AS covered USING (event)
ORDER BY self_cores DESC, total_cores DESC, function
LIMIT 30
