-- One row per deployment with an image that neither a model nor a person has labelled.
--
-- requires: predictions, current_labels
SELECT DISTINCT deployment FROM (FROM predictions WHERE route = 'unclassified')
ANTI JOIN current_labels USING (image_id)
