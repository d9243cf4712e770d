-- One row per group of sightings that all count alike, before the rules of samples and sites apply.
-- `image_count` is the images with this label. `prediction_count` counts an image with several labels once.
--
-- requires: prediction_sums, overridden_sightings, measured_samples, add_local_time
-- parameters: tally_step
CREATE TEMP TABLE raw_tallies AS
WITH unchanged_sums AS (FROM prediction_sums WHERE overridden_image_id IS NULL)
SELECT deployment, sample_id, model_version, label, instrument, confidence_band,
       image_count, image_count * is_first_of_image::INT AS prediction_count, agreement_sum, agreement_count,
       has_copies, arrived_at, min_confidence, is_out_of_domain, model_label, is_human_label, is_validated,
       coalesce(measured_samples.is_on_duty, tally.is_on_duty) AS is_on_duty,
       coalesce(measured_samples.is_in_range, tally.is_in_range) AS is_in_range,
       coalesce(measured_samples.local_time, date_trunc($tally_step, tally.local_time)) AS local_time
FROM (SELECT *, label AS model_label, false AS is_human_label, false AS is_validated,
             true AS is_first_of_image
      FROM add_local_time(unchanged_sums)
      UNION ALL BY NAME
      FROM overridden_sightings WHERE is_first_of_label) tally
LEFT JOIN measured_samples USING (deployment, sample_id)
