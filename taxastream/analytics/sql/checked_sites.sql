-- One row per scanned deployment. Where files are unread or missing, at it or at a camera of its station, its
-- counts are only lower bounds, so it has no effort. Excluding a camera's package excludes the camera.
--
-- requires: declared_sites, sample_states, unread_inputs
CREATE TEMP TABLE checked_sites AS
WITH camera_packages AS (FROM sample_states WHERE NOT is_water_sample),
flagged_sites AS (
    SELECT * REPLACE (
               is_excluded
               OR (deployment IN (SELECT deployment FROM camera_packages WHERE excluded NOT NULL)) IS TRUE
                   AS is_excluded),
           (deployment IN (SELECT deployment FROM unread_inputs
                           UNION ALL
                           SELECT deployment FROM camera_packages WHERE exclusion_reason NOT NULL)) IS TRUE
               AS has_missing_files
    FROM declared_sites),
station_checks AS (
    SELECT *,
           has_missing_files
               OR (station NOT NULL
                   AND bool_or(has_missing_files AND NOT is_excluded) OVER (PARTITION BY station))
               AS is_incomplete
    FROM flagged_sites)
SELECT * EXCLUDE (has_missing_files) REPLACE (if(is_incomplete, NULL, daily_effort) AS daily_effort)
FROM station_checks
