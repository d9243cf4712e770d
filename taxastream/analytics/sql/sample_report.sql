-- One row per selected sample, with the reason why it is excluded and the values that were not used.
--
-- requires: sample_states, sites
SELECT deployment, sample_id, started_at, received_count AS images, expected_images,
       exclusion_reason AS left_out, volume_ml, volume_method, imaged_share, depth_min_m, depth_max_m,
       sample_states.latitude, sample_states.longitude,
       nullif(array_to_string(warnings, '; '), '') AS warnings
FROM sample_states JOIN sites USING (deployment)
WHERE is_selected AND is_in_range
ORDER BY deployment, started_at, sample_id
