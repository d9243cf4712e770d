-- The ids of the `max_count` images of one model name that people have most recently labelled as one of `labels`,
-- and as nothing else.
--
-- requires: current_labels, predictions, pending_audits
-- parameters: labels, model_versions, model_deployments, max_count
SELECT image_id
FROM (
    SELECT image_id, max(stored_at) AS labelled_at FROM current_labels
    GROUP BY image_id HAVING bool_and(label IN $labels::TEXT[])
) JOIN predictions USING (image_id) ANTI JOIN pending_audits USING (image_id)
WHERE if(model_version IS NULL, list_contains($model_deployments::TEXT[], deployment),
         list_contains($model_versions::TEXT[], model_version))
ORDER BY labelled_at DESC, image_id
LIMIT $max_count
