-- One row per deployment that would publish a time with no zone while its `utc_offset` is not known.
--
-- requires: exported_deployments, deployments, published_sightings, counted_water_samples
WITH unknown_offsets AS (FROM exported_deployments WHERE NOT is_offset_known)
SELECT deployment FROM unknown_offsets JOIN deployments ON name = deployment
WHERE is_camera AND start NOT NULL AND NOT dates_have_zone
UNION
SELECT deployment FROM published_sightings SEMI JOIN unknown_offsets USING (deployment)
WHERE is_camera AND captured_at NOT NULL AND NOT clock_has_zone
UNION
SELECT deployment FROM counted_water_samples SEMI JOIN unknown_offsets USING (deployment)
WHERE started_at NOT NULL AND NOT clock_has_zone
ORDER BY deployment
