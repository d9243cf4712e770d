-- One row per classification of a whole frame that the model did not find too novel to judge. A model that
-- classified only a detector's crops has not seen the rest of the frame.
--
-- requires: predictions, past_predictions, backfill
-- parameters: max_check_novelty
-- fragments: is_related_exposure
CREATE TEMP VIEW whole_frame_scores AS
SELECT image_id, model_version
FROM (SELECT image_id, model_version, boxes_id, novelty FROM predictions
      UNION ALL SELECT image_id, model_version, boxes_id, novelty FROM past_predictions
      UNION ALL SELECT image_id, model_version, boxes_id, novelty FROM backfill)
WHERE boxes_id IS NULL AND coalesce(novelty, 0) <= $max_check_novelty AND {is_related_exposure}
