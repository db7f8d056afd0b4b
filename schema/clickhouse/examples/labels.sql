-- How much CPU time does each version take on each host?
--
-- `labels` is a JSON object. Change `version` to another key.
SELECT visitParamExtractString(labels, 'version') AS version, host,
       round(sum(weight) / 1e9, 1) AS cpu_seconds
FROM samples
WHERE event = 'cpu-clock'
GROUP BY version, host
ORDER BY cpu_seconds DESC, version, host
LIMIT 30
