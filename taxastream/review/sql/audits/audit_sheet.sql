-- One row per pending image of one draw, or of all if `draw` is null, in the order in which to label them.
-- It omits the model's label, which would bias the answer.
--
-- requires: pending_audits, predictions
-- parameters: draw
SELECT image_id, predictions.deployment, source, NULL::TEXT AS label
FROM pending_audits JOIN predictions USING (image_id)
WHERE draw = coalesce($draw, draw)
ORDER BY draw, position
