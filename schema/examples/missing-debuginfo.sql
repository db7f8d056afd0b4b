-- Which missing debuginfo hurts most?
--
-- Ranks binaries by the weight of their unnamed frames. `self` counts the samples whose leaf has no
-- name, and `total` those with any unnamed frame. Adding the files with `farstack debuginfo add`
-- also names the samples that are already stored.
WITH parameters AS MATERIALIZED (
    SELECT 0 AS since, -- unixepoch() - 3600 is the last hour.
           (SELECT event FROM coverage GROUP BY event HAVING sum(sampled) > 0
            ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), by_stack AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT stack_id, total(weight) AS weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
    GROUP BY stack_id
), unnamed AS ( -- A binary counts once in a stack.
    SELECT build_id, weight, min(depth) = 0 AS is_leaf
    FROM by_stack CROSS JOIN stack_frames USING (stack_id)
    WHERE symbol IS NULL
    GROUP BY stack_id, build_id
), by_binary AS (
    SELECT build_id, total(weight * is_leaf) AS self, total(weight) AS total
    FROM unnamed GROUP BY build_id
)
SELECT name, state,
       round(100 * self / (SELECT total(weight) FROM by_stack), 2) AS self_percent,
       round(100 * total / (SELECT total(weight) FROM by_stack), 2) AS total_percent,
       build_id, last_error
FROM by_binary JOIN binaries USING (build_id)
ORDER BY self DESC, total DESC, name
LIMIT 30;
