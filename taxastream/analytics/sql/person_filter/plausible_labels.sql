-- One row per label that a model found plausible in a result with more than one such label.
--
-- requires: model_scores, build_evidence_key
-- parameters: min_plausible_probability
-- build if: has_frames
-- empty columns: image_id TEXT, model_version TEXT, label TEXT, evidence_key TEXT
CREATE TEMP VIEW plausible_labels AS
SELECT image_id, model_version, label, build_evidence_key(route, model_version, boxes_id, label) AS evidence_key
FROM (SELECT image_id, model_version, boxes_id, route,
             unnest(top_labels) AS label, unnest(top_probabilities) AS probability
      FROM model_scores
      WHERE top_probabilities[2] >= $min_plausible_probability)
WHERE probability >= $min_plausible_probability
