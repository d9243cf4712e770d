-- One row per survey, label and provenance of the label, withheld images included.
--
-- requires: scoped_sightings, exported_deployments, haul_samples, withheld_images, hash_parts
-- parameters: default_identifier
CREATE TEMP TABLE survey_tallies AS
WITH surveyed_sightings AS (
    SELECT sighting.*,
           coalesce(haul_samples.survey_id,
                    CASE WHEN sighting.is_camera THEN hash_parts([deployment_key])
                         WHEN sighting.period NOT NULL THEN hash_parts([deployment_key, sighting.period]) END)
               AS survey_id
    FROM scoped_sightings sighting
    JOIN exported_deployments USING (deployment)
    LEFT JOIN haul_samples USING (deployment, sample_id))
SELECT survey_id, deployment, is_camera, haul NOT NULL AS has_haul, model_version, label, is_validated,
       is_out_of_domain, image_id IN (FROM withheld_images) AS is_withheld,
       coalesce(labelled_by, $default_identifier::TEXT) AS labelled_by,
       count(*) FILTER (is_first_of_label) AS image_count,
       sum(weight) FILTER (is_first_of_label) AS weighted_count,
       max(labelled_at) AS labelled_at, min(local_time) AS starts_at, max(local_time) AS ends_at
FROM surveyed_sightings
WHERE survey_id NOT NULL
GROUP BY ALL
