-- The rows of deployments.csv, with every column of the 1.0.2 schema in its order.
--
-- requires: package_deployments, add_blur_uncertainty, format_iso_time
CREATE TEMP VIEW camtrap_deployments AS
SELECT package_deployment_id AS deploymentID,
       location_id AS locationID,
       public_location AS locationName,
       public_latitude AS latitude,
       public_longitude AS longitude,
       add_blur_uncertainty(site_uncertainty_m, is_blurred) AS coordinateUncertainty,
       format_iso_time(starts_at, utc_offset) AS deploymentStart,
       format_iso_time(ends_at, utc_offset) AS deploymentEnd,
       NULL AS setupBy, NULL AS cameraID, NULL AS cameraModel, NULL AS cameraDelay, NULL AS cameraHeight,
       if(depth_m >= 0, depth_m, NULL) AS cameraDepth,
       NULL AS cameraTilt, NULL AS cameraHeading, NULL AS detectionDistance, NULL AS timestampIssues,
       NULL AS baitUse, NULL AS featureType, NULL AS habitat, NULL AS deploymentGroups, NULL AS deploymentTags,
       nullif(concat_ws('; ',
                        schedule_comment,
                        if(daily_effort IS NULL, 'some files are missing or unread', NULL),
                        if(is_blurred, 'place blurred to protect a sensitive taxon', NULL)),
              '') AS deploymentComments
FROM package_deployments
ORDER BY public_name, starts_at
