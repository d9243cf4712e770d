-- One row per stored sample, with null in place of each implausible value, so that none yields a rate.
-- Rows of table format 1 were stored unchecked. Times are checked only here, after their clock corrections.
--
-- A subset has no `volume_ml` and no `imaged_share`. `is_subset`, `is_analysis_time` and `warnings` are never
-- null. `implausible_reason` says why the sample is excluded from counts and effort. `is_position_unknown`
-- means that its files gave an unusable position, which the deployment's position must not replace.
--
-- The checked fields are those of `plausibility.LIMITS`, and warnings follow `plausibility.format_warning`.
--
-- requires: samples
-- parameters: camera_instrument
-- fragments: implausible_number_flags, implausible_time_predicate, analysis_time_predicate
CREATE TEMP TABLE checked_samples AS
WITH flagged_samples AS (
    SELECT *, {implausible_number_flags},
           coalesce((latitude IS NULL) != (longitude IS NULL) OR (latitude = 0 AND longitude = 0), false)
               AS is_bad_position,
           -- A time that a person has set is accepted, and a camera's effort comes from its deployment's
           -- dates.
           coalesce(instrument IS DISTINCT FROM $camera_instrument AND NOT list_contains(edited, 'started_at')
                    AND ({implausible_time_predicate}), false) AS is_bad_time
    FROM samples)
SELECT * EXCLUDE (is_bad_volume_ml, is_bad_imaged_share, is_bad_depth_min_m, is_bad_depth_max_m,
                  is_bad_pixel_um, is_bad_position, is_bad_time)
         REPLACE (
           if(is_bad_volume_ml OR is_subset, NULL, volume_ml) AS volume_ml,
           if(is_bad_volume_ml OR is_subset, NULL, volume_method) AS volume_method,
           if(is_bad_imaged_share OR is_subset, NULL, imaged_share) AS imaged_share,
           if(is_bad_depth_min_m, NULL, depth_min_m) AS depth_min_m,
           if(is_bad_depth_max_m, NULL, depth_max_m) AS depth_max_m,
           if(is_bad_pixel_um, NULL, pixel_um) AS pixel_um,
           if(is_bad_position, NULL, latitude) AS latitude,
           if(is_bad_position, NULL, longitude) AS longitude,
           coalesce(is_subset, false) AS is_subset,
           -- Format 1, and the messages of senders that write it, do not mark a laboratory run's time as
           -- such.
           coalesce(is_analysis_time OR ({analysis_time_predicate}), false)
               AND NOT list_contains(edited, 'started_at') AS is_analysis_time,
           list_concat(warnings, list_filter([
               if(is_bad_volume_ml, 'volume_ml: ' || volume_ml || ' is implausible', NULL),
               if(is_bad_imaged_share, 'imaged_share: ' || imaged_share || ' is implausible', NULL),
               if(is_bad_depth_min_m, 'depth_min_m: ' || depth_min_m || ' is implausible', NULL),
               if(is_bad_depth_max_m, 'depth_max_m: ' || depth_max_m || ' is implausible', NULL),
               if(is_bad_pixel_um, 'pixel_um: ' || pixel_um || ' is implausible', NULL),
               if(is_bad_position, 'position: ' || concat_ws(', ', latitude, longitude) || ' is implausible',
                  NULL),
               if(is_bad_time,
                  'started_at: ' || concat_ws(' to ', started_at, ended_at) || ' is implausible', NULL)
           ], lambda warning: warning NOT NULL)) AS warnings),
       CASE WHEN is_bad_time THEN 'implausible time'
            -- No image in an unknown volume is no evidence of absence.
            WHEN expected_images = 0
                 AND (is_bad_volume_ml
                      OR len(list_filter(warnings, lambda warning: starts_with(warning, 'volume_ml: '))) > 0)
                THEN 'implausible volume'
       END AS implausible_reason,
       is_bad_position
           OR (latitude IS NULL
               AND len(list_filter(warnings, lambda warning: starts_with(warning, 'position: '))) > 0)
               IS TRUE
           AS is_position_unknown
FROM flagged_samples
