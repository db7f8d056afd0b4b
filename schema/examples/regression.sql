-- What regressed between two versions?
--
-- Compares each function's share of the weight in two versions. Shares make a canary on one host
-- comparable with a whole fleet. The functions whose self share grew most come first.
WITH parameters AS MATERIALIZED (
    SELECT 'version' AS label,
           NULL AS base,      -- NULL is the version that appeared before `candidate`.
           NULL AS candidate, -- NULL is the version that appeared last.
           NULL AS service,   -- NULL is all of them.
           0 AS since,        -- unixepoch() - 3600 is the last hour.
           (SELECT event FROM coverage GROUP BY event HAVING sum(sampled) > 0
            ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), labelled AS NOT MATERIALIZED (
    SELECT labels ->> (SELECT printf('$."%s"', label) FROM parameters) AS version,
           time, stack_id, weight
    FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
      AND ((SELECT service FROM parameters) IS NULL OR service = (SELECT service FROM parameters))
), by_stack AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT version, stack_id, total(weight) AS weight, min(time) AS first, max(time) AS last
    FROM labelled WHERE version IS NOT NULL GROUP BY stack_id, version
), versions AS MATERIALIZED (
    -- Versions that began in the same bucket are told apart by their end, and then by name.
    SELECT version, total(weight) AS whole,
           row_number() OVER (ORDER BY min(first), max(last), length(version), version) AS age
    FROM by_stack GROUP BY version
), new AS MATERIALIZED (
    SELECT versions.* FROM versions, parameters
    WHERE candidate IS NULL OR version = CAST(candidate AS TEXT) ORDER BY age DESC LIMIT 1
), old AS MATERIALIZED (
    SELECT v.* FROM versions v, new, parameters
    WHERE iif(base IS NULL, v.age = new.age - 1, v.version = CAST(base AS TEXT))
), shares AS MATERIALIZED (
    SELECT stack_id,
           100 * total(weight * (s.version = old.version)) / old.whole AS before,
           100 * total(weight * (s.version = new.version)) / new.whole AS after
    FROM old, new, by_stack s WHERE s.version IN (old.version, new.version)
    GROUP BY stack_id
), leaves AS MATERIALIZED ( -- Rank by the leaves first, to leave out what will not be shown.
    SELECT function, round(total(after - before), 2) AS change
    FROM shares CROSS JOIN stack_frames USING (stack_id) WHERE depth = 0
    GROUP BY function, module
), cutoff AS MATERIALIZED (
    SELECT change FROM leaves WHERE change > 0 ORDER BY change DESC LIMIT 1 OFFSET 29
), functions AS ( -- A function counts once in a stack, even with recursion.
    SELECT function, module, before, after, min(depth) = 0 AS is_leaf
    FROM shares CROSS JOIN stack_frames USING (stack_id)
    WHERE NOT EXISTS (SELECT 1 FROM cutoff)
       OR function IN (SELECT function FROM leaves WHERE change >= (SELECT change FROM cutoff))
    GROUP BY stack_id, function, module
)
SELECT function, module,
       (SELECT version FROM old) AS base,
       (SELECT version FROM new) AS candidate,
       round(total(before * is_leaf), 2) AS base_self_percent,
       round(total(after * is_leaf), 2) AS self_percent,
       round(total((after - before) * is_leaf), 2) AS self_change,
       round(total(after - before), 2) AS total_change
FROM functions
GROUP BY function, module
ORDER BY self_change DESC, total_change DESC, function
LIMIT 30;
