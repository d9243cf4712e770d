-- One row per sighting of a listed frame, with a frame's rows consecutive. `box` is a detection's own, and
-- `frame_boxes` are the animal boxes of a frame that has a human label.
--
-- requires: published_sightings, listed_frames, label_categories, detections, current_labels
WITH boxes AS NOT MATERIALIZED (
    SELECT detection_id, image_id, boxes_id, struct_pack(score, x, y, width, height) AS box FROM detections),
labelled_frame_boxes AS (
    SELECT image_id, boxes_id, list(box ORDER BY detection_id) AS frame_boxes
    FROM boxes SEMI JOIN current_labels USING (image_id)
    GROUP BY ALL)
SELECT image_id, path, get_current_name(label) AS label, is_human_label, confidence,
       list_transform(top_labels, lambda name: get_current_name(name)) AS top_labels, top_probabilities,
       category, box,
       if(is_human_label, frame_boxes, NULL) AS frame_boxes, other_boxes
FROM published_sightings
JOIN listed_frames USING (image_id)
JOIN label_categories USING (model_version, label)
LEFT JOIN (SELECT detection_id AS sighting_id, box FROM boxes) USING (sighting_id)
LEFT JOIN labelled_frame_boxes USING (image_id, boxes_id)
ORDER BY path, image_id, sighting_id
