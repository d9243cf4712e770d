-- One row per label that anyone has given or found plausible, overridden or not. A reviewer's label has a null
-- `model_version`.
--
-- requires: labels, model_scores, plausible_labels, build_evidence_key
-- parameters: min_strong_probability
-- fragments: is_related_exposure
CREATE TEMP VIEW reported_labels AS
SELECT image_id, NULL::TEXT AS model_version, label, hierarchy, true AS is_strong, label_id AS evidence_key
FROM labels WHERE {is_related_exposure}
UNION ALL
SELECT image_id, model_version, label, NULL, is_current OR coalesce(confidence, 1) >= $min_strong_probability,
       build_evidence_key(route, model_version, boxes_id, label)
FROM model_scores
UNION ALL
SELECT image_id, model_version, label, NULL, false, evidence_key FROM plausible_labels
