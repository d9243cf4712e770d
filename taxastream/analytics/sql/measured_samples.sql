-- One row per water sample with a known volume. Its images take its time, so theirs need not be read.
--
-- requires: localized_samples
-- parameters: camera_instrument, tally_step
CREATE TEMP TABLE measured_samples AS
SELECT deployment, sample_id, true AS is_on_duty, is_in_range,
       date_trunc($tally_step, local_time) AS local_time
FROM localized_samples
WHERE volume_ml NOT NULL AND imaged_share NOT NULL AND instrument IS DISTINCT FROM $camera_instrument
