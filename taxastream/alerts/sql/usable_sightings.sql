-- One row per sighting in the declared active time, even if its sample is not complete yet.
--
-- requires: raw_sightings, samples
CREATE TEMP VIEW usable_sightings AS
SELECT *, coalesce(arrived_at, stored_at) AS arrival_time
FROM raw_sightings
ANTI JOIN (FROM samples WHERE excluded NOT NULL OR flag IN ('beads', 'skipped')) USING (deployment, sample_id)
WHERE is_on_duty AND is_in_range
