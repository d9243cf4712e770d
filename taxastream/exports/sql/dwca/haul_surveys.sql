-- One row per depth layer of a haul, in the columns of `surveys`.
--
-- requires: haul_samples, exported_deployments, format_iso_time
CREATE TEMP VIEW haul_surveys AS
SELECT survey_id, deployment, 'sample' AS survey_type, haul,
       format_iso_time(min(haul_time), utc_offset) AS event_date,
       min(haul_time) AS starts_at, min(haul_time) AS ends_at, max(litres) AS effort,
       coalesce(depth_min_m, depth_m) AS depth_min_m,
       coalesce(depth_max_m, depth_m) AS depth_max_m,
       -- A sample whose position was unreadable was not taken at the deployment's.
       coalesce(first(water.latitude ORDER BY water.latitude IS NULL, sample_id),
                if(bool_or(is_position_unknown), NULL, any_value(exported.latitude))) AS latitude,
       coalesce(first(water.longitude ORDER BY water.latitude IS NULL, sample_id),
                if(bool_or(is_position_unknown), NULL, any_value(exported.longitude))) AS longitude,
       if(count(water.latitude) > 0, max(water.coordinate_uncertainty_m), any_value(site_uncertainty_m))
           AS uncertainty_m,
       bool_or(weight > 1.001) AS is_partly_imaged
FROM haul_samples water JOIN exported_deployments exported USING (deployment)
GROUP BY survey_id, deployment, haul, utc_offset, depth_min_m, depth_max_m, depth_m
