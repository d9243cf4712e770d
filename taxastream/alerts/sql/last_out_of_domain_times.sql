-- One row per deployment with an image outside its model's domain: the last such capture, or else arrival.
--
-- requires: usable_sightings
SELECT deployment, max(coalesce(captured_at, arrival_time)) AS last_time
FROM usable_sightings
WHERE is_out_of_domain
GROUP BY ALL
