-- One observation per box, human label, or frame with neither. A frame that only the detector has labelled is
-- described by its boxes, if it has any. A label that a frame inherits from its event is neither a person's nor a
-- machine's view of that frame, so it has no `classificationMethod`.
--
-- requires: published_sightings, package_frames, observation_labels, label_box_counts, visit_sightings, detections
-- requires: hash_private_id, format_iso_time
CREATE TEMP VIEW sighting_observations AS
SELECT hash_private_id(sighting_id, is_blurred) AS observationID,
       package_deployment_id AS deploymentID, media_id AS mediaID, visit_id AS eventID,
       iso_time AS eventStart, iso_time AS eventEnd, 'media' AS observationLevel,
       CASE WHEN may_show_person AND NOT is_validated AND kind = 'non-living' AND NOT is_vehicle THEN 'unknown'
            WHEN kind = 'unclassified' AND x NOT NULL THEN 'animal'
            ELSE observation_type END AS observationType,
       name AS scientificName,
       CASE WHEN observationType = 'blank' THEN NULL
            WHEN x NOT NULL THEN 1
            WHEN is_validated THEN coalesce(individual_count, box_count)
            ELSE box_count END AS count,
       x AS bboxX, y AS bboxY, width AS bboxWidth, height AS bboxHeight,
       CASE WHEN is_validated THEN 'human'
            WHEN NOT is_human_label AND observationType != 'unclassified' THEN 'machine' END AS classificationMethod,
       CASE WHEN is_validated THEN labelled_by
            WHEN is_human_label OR observationType = 'unclassified' THEN NULL
            WHEN route IN ('detector', 'unclassified') THEN 'detector'
            ELSE 'taxastream model ' || model_version END AS classifiedBy,
       format_iso_time(CASE WHEN is_validated THEN labelled_at WHEN NOT is_human_label THEN classified_at END, 'Z')
           AS classificationTimestamp,
       if(is_human_label, NULL, round(confidence, 6)) AS classificationProbability,
       if(kind = 'unclassified', NULL, 'label:' || get_current_name(label)) AS observationTags,
       if(is_human_label AND NOT is_validated, 'Inferred from the label of its event.', NULL)
           AS observationComments
FROM published_sightings
JOIN package_frames USING (image_id)
JOIN observation_labels USING (model_version, label)
LEFT JOIN label_box_counts USING (sighting_id)
LEFT JOIN (SELECT sighting_id, visit_id FROM visit_sightings) USING (sighting_id)
LEFT JOIN (SELECT detection_id AS sighting_id, x, y, width, height FROM detections) USING (sighting_id)
WHERE is_human_label OR NOT coalesce(route = 'detector' AND len(other_boxes) > 0, false)
