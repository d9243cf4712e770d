-- One row per camera trap, in the columns of `surveys`. Without declared dates, its published frames date it.
--
-- requires: exported_deployments, declared_periods, survey_tallies, effort_intervals
-- requires: hash_parts, format_iso_time
CREATE TEMP VIEW camera_surveys AS
WITH observed_periods AS (
    SELECT deployment, min(starts_at) AS starts_at, max(ends_at) AS ends_at
    FROM survey_tallies WHERE NOT is_withheld GROUP BY ALL),
site_efforts AS (SELECT site, sum(effort) AS effort FROM effort_intervals GROUP BY ALL),
cameras AS (
    SELECT hash_parts([deployment_key]) AS survey_id, deployment, 'camera' AS survey_type, utc_offset, effort,
           coalesce(declared_periods.starts_at, observed_periods.starts_at) AS starts_at,
           coalesce(declared_periods.ends_at, observed_periods.ends_at) AS ends_at,
           depth_m AS depth_min_m, depth_m AS depth_max_m, latitude, longitude,
           site_uncertainty_m AS uncertainty_m
    FROM exported_deployments
    LEFT JOIN declared_periods USING (deployment)
    LEFT JOIN observed_periods USING (deployment)
    LEFT JOIN site_efforts USING (site)
    WHERE is_camera)
SELECT * EXCLUDE (utc_offset),
       format_iso_time(starts_at, utc_offset) || '/' || format_iso_time(ends_at, utc_offset) AS event_date
FROM cameras
WHERE starts_at NOT NULL
