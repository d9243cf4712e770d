-- One row per image of one model name that a cluster may hold: it is stored, is not a frame in which a detector
-- found no animal, and is in no audit.
--
-- requires: predictions, images, audits
-- parameters: model_versions, model_deployments, deployment
CREATE TEMP VIEW pool_candidates AS
SELECT image_id, boxes_id, label, confidence, novelty
FROM predictions SEMI JOIN images USING (image_id) ANTI JOIN audits USING (image_id)
WHERE route IS DISTINCT FROM 'detector'
    AND if(model_version IS NULL, list_contains($model_deployments::TEXT[], deployment),
           list_contains($model_versions::TEXT[], model_version))
    AND ($deployment::TEXT IS NULL OR deployment = $deployment::TEXT)
