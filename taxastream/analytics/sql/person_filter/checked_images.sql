-- One row per person check of an image. A `boxes_id` alone is none: table format 1 dropped faint person boxes,
-- and read its own exports as detector files.
--
-- requires: screenings, whole_frame_scores, current_labels, label_findings, predictions, deployments
-- requires: camera_deployments
-- parameters: person_class_versions, camera_instrument
-- fragments: is_related_exposure
-- build if: has_frames
-- empty columns: image_id TEXT
CREATE TEMP VIEW checked_images AS
SELECT image_id FROM screenings WHERE result = 'checked' AND {is_related_exposure}
UNION ALL
SELECT image_id FROM whole_frame_scores WHERE list_contains($person_class_versions::TEXT[], model_version)
UNION ALL
SELECT image_id
FROM current_labels SEMI JOIN (FROM label_findings WHERE model_version IS NULL AND is_check) USING (label)
-- Format 1 has no `is_inferred`. There, the console's event queue and Camtrap DP packages gave an event's label
-- to all its frames. A package's animals have themselves as their hierarchy.
WHERE NOT coalesce(is_inferred,
                   origin = 'console: events'
                       OR (origin IN ('file', 'import') AND (hierarchy = label OR label = 'empty')),
                   false)
    AND {is_related_exposure}
UNION ALL
-- Before the first model, no label is a class yet, and nothing tells plain crops from frames. Any direct label
-- then counts, unless something marks the image as a camera trap's.
SELECT image_id
FROM current_labels
SEMI JOIN (FROM label_findings WHERE model_version IS NULL AND NOT is_unidentified) USING (label)
SEMI JOIN (FROM predictions
           WHERE route = 'unclassified' AND boxes_id IS NULL AND instrument IS NULL AND {is_related_exposure}
               AND deployment NOT IN (
                   FROM camera_deployments
                   UNION ALL SELECT name FROM deployments WHERE kind = $camera_instrument OR start NOT NULL)
) USING (image_id)
WHERE is_inferred IS NOT TRUE
