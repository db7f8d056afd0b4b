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
), by_labels AS MATERIALIZED ( -- Parsing JSON and naming stacks are slow, so add up first.
    SELECT labels, stack_id, total(weight) AS weight, min(time) AS first, max(time) AS last
    FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
      AND ((SELECT service FROM parameters) IS NULL OR service = (SELECT service FROM parameters))
    GROUP BY stack_id, labels
), by_stack AS MATERIALIZED (
    SELECT labels ->> printf('$."%s"', label) AS version, stack_id, weight, first, last
    FROM parameters, by_labels
), versions AS MATERIALIZED (
    -- Versions that began in the same bucket are told apart by their end, and then by name.
    SELECT version, total(weight) AS whole,
           row_number() OVER (ORDER BY min(first), max(last), length(version), version) AS age
    FROM by_stack WHERE version IS NOT NULL GROUP BY version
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
)
SELECT function, module,
       (SELECT version FROM old) AS base,
       (SELECT version FROM new) AS candidate,
       round(total(before * is_leaf), 2) AS base_self_percent,
       round(total(after * is_leaf), 2) AS self_percent,
       round(total((after - before) * is_leaf), 2) AS self_change,
       round(total(after - before), 2) AS total_change
FROM shares CROSS JOIN stack_functions USING (stack_id)
GROUP BY function, module
ORDER BY self_change DESC, total_change DESC, function
LIMIT 30;
