-- One observation per box of a person or a vehicle, in a frame that has no human label.
--
-- requires: published_sightings, package_frames, visit_sightings, hash_parts, hash_with_salt
CREATE TEMP VIEW other_box_observations AS
WITH boxes AS (
    SELECT image_id, unnest(other_boxes, recursive := true), generate_subscripts(other_boxes, 1) AS box_number
    FROM published_sightings
    WHERE is_first_of_image AND NOT is_human_label)
SELECT hash_parts([if(is_blurred, hash_with_salt(image_id), image_id), box_number::TEXT]) AS observationID,
       package_deployment_id AS deploymentID, media_id AS mediaID,
       if(kind = 'person', visit_id, NULL) AS eventID,
       iso_time AS eventStart, iso_time AS eventEnd, 'media' AS observationLevel,
       if(kind = 'person', 'human', 'vehicle') AS observationType, 1 AS count,
       x AS bboxX, y AS bboxY, width AS bboxWidth, height AS bboxHeight,
       'machine' AS classificationMethod, 'detector' AS classifiedBy, score AS classificationProbability
FROM boxes
JOIN package_frames USING (image_id)
LEFT JOIN (SELECT sighting_id AS image_id, visit_id FROM visit_sightings) USING (image_id)
