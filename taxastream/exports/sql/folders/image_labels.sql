-- One row per published image that the selection of labels admits. `omission` says why it has no single label
-- to be filed under, and `status` why its file may not be exported.
--
-- requires: published_sightings, label_taxa, reported_taxa, exported_deployments, nonpublic_images
-- requires: hash_with_salt
-- parameters: is_validated_only
CREATE TEMP TABLE image_labels AS
WITH images AS (
    SELECT image_id, deployment, is_camera, model_version, is_human_label, is_validated,
           min(reported_taxa.taxon) AS label,
           CASE WHEN bool_or(label_taxa.kind = 'unclassified') THEN 'unclassified'
                WHEN bool_or(is_out_of_domain) THEN 'out_of_domain'
                WHEN min(reported_taxa.taxon) != max(reported_taxa.taxon) THEN 'multiple_labels' END AS omission,
           max(confidence) AS confidence, max(labelled_by) AS labelled_by, max(labelled_at) AS labelled_at
    FROM published_sightings
    JOIN label_taxa USING (model_version, label)
    JOIN reported_taxa USING (taxon_id)
    WHERE is_validated OR NOT $is_validated_only
    GROUP BY image_id, deployment, is_camera, model_version, is_human_label, is_validated)
SELECT images.* EXCLUDE (deployment, is_camera), public_name AS deployment,
       -- An image's id ends with a hash of its deployment's name.
       if(is_blurred, get_base_id(image_id) || '-' || left(hash_with_salt(image_id), 8), image_id) AS public_id,
       CASE WHEN is_blurred AND images.is_camera THEN 'blurred'
            WHEN NOT is_file_allowed THEN status END AS status
FROM images
JOIN exported_deployments USING (deployment)
LEFT JOIN nonpublic_images USING (image_id)
