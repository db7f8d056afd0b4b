-- Can these stacks be trusted?
--
-- For each event, the percent of its samples by how the stacks end. `complete` ones reached the
-- outermost frame, `stitched` ones borrowed their outer part from an earlier sample, `unverified`
-- ones were walked by the kernel or CPU, and the rest lack their outer callers.
SELECT event, sum(n) AS sampled,
       round(100 * sumIf(n, ending = 'complete') / sampled, 2) AS complete,
       round(100 * sumIf(n, ending = 'stitched') / sampled, 2) AS stitched,
       round(100 * sumIf(n, ending = 'unverified') / sampled, 2) AS unverified,
       round(100 * sumIf(n, ending NOT IN ('complete', 'stitched', 'unverified')) / sampled, 2)
       AS incomplete
FROM (SELECT stack_id, event, sum(count) AS n FROM samples GROUP BY stack_id, event) AS sums
ANY LEFT JOIN (SELECT stack_id, ending FROM stacks) AS walked USING (stack_id)
GROUP BY event
ORDER BY sampled DESC, event
