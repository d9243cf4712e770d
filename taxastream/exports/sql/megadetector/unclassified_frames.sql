-- One row per frame that neither a detector, a model nor a person has examined. The format has no entry for
-- that: with no detections, it would be an empty frame.
--
-- requires: published_sightings
-- parameters: unclassified_label
CREATE TEMP TABLE unclassified_frames AS
SELECT image_id FROM published_sightings WHERE label = $unclassified_label AND boxes_id IS NULL
