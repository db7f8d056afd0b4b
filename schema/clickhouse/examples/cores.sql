-- How many cores does a function cost across the fleet?
--
-- A clock's weight is nanoseconds whatever the sampling rate, so weight over the time in which any
-- host was watched is the average number of busy cores. `total` includes what the function calls.
SELECT function, module, round(self_weight / 1e9 / seconds, 3) AS self_cores,
       round(total_weight / 1e9 / seconds, 3) AS total_cores
FROM (SELECT * FROM hot_functions WHERE event = 'cpu-clock') AS costs
-- Spans overlap. With their starts and their ends each sorted, there is a gap wherever a start comes
-- after the end that is one place earlier.
ANY LEFT JOIN (SELECT event,
                      ends[-1] - starts[1] - arraySum((next, last) -> greatest(next - last, 0),
                                                      arrayPopFront(starts), arrayPopBack(ends))
                      AS seconds
               FROM (SELECT event, arraySort(groupArray(start_time)) AS starts,
                            arraySort(groupArray(end_time)) AS ends
                     FROM spans GROUP BY event)) AS covered USING (event)
ORDER BY self_cores DESC, total_cores DESC, function
LIMIT 30
