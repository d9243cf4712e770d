-- One row per pair of deployments that hold the same images.
--
-- requires: predictions, deployments
-- build if: has_image_copies
-- empty columns: deployment TEXT, also_in TEXT, images BIGINT, example TEXT
CREATE TEMP TABLE shared_images AS
WITH included_images AS NOT MATERIALIZED (
    SELECT deployment, source, is_copy, get_base_id(image_id) AS base_id
    FROM predictions
    WHERE deployment NOT IN (SELECT name FROM deployments WHERE excluded))
SELECT duplicate.deployment, original.deployment AS also_in, count(*) AS images,
       min(duplicate.source) AS example
FROM included_images original
JOIN (FROM included_images WHERE is_copy) duplicate USING (base_id)
WHERE original.deployment != duplicate.deployment
    AND (NOT original.is_copy OR original.deployment < duplicate.deployment)
GROUP BY ALL
