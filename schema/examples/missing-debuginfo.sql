-- Which missing debuginfo hurts most?
--
-- Ranks binaries by the weight of their unnamed frames. `self` counts the samples whose leaf has no
-- name, and `total` those with any unnamed frame. Adding the files with `farstack debuginfo add`
-- also names the samples that are already stored. All generated code without a name is the one row
-- [anon]; `farstack debuginfo missing` splits that by program, and says what would name it.
WITH parameters AS MATERIALIZED (
    SELECT 0 AS since, -- unixepoch() - 3600 is the last hour.
           (SELECT event FROM coverage GROUP BY event HAVING sum(sampled) > 0
            ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), by_host AS MATERIALIZED (
    SELECT stack_id, host, total(weight) AS weight FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
    GROUP BY stack_id, host
), unnamed AS MATERIALIZED ( -- Naming is the slow step. A binary counts once in a stack.
    SELECT stack_id, build_id, module, min(depth) = 0 AS is_leaf
    FROM (SELECT DISTINCT stack_id FROM by_host) CROSS JOIN stack_frames USING (stack_id)
    WHERE symbol IS NULL AND (build_id NOT NULL OR kind = 'jit')
      AND module NOT GLOB '[[]vdso*' -- The kernel provides it, so there is no file to add.
    GROUP BY stack_id, build_id
), by_binary AS (
    SELECT build_id, module, total(weight * is_leaf) AS self, total(weight) AS total,
           count(DISTINCT host) AS hosts, min(host) AS first_host
    FROM unnamed JOIN by_host USING (stack_id) GROUP BY build_id
)
SELECT coalesce(name, module) AS name, state,
       round(100 * self / (SELECT total(weight) FROM by_host), 2) AS self_percent,
       round(100 * total / (SELECT total(weight) FROM by_host), 2) AS total_percent,
       build_id, last_error, hosts, first_host
FROM by_binary LEFT JOIN binaries USING (build_id)
ORDER BY self DESC, total DESC, name
LIMIT 30;
