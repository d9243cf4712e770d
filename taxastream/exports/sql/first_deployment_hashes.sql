-- One row per deployment with images: the deployment hash of its first image. The oldest deployment is first.
--
-- requires: predictions
SELECT deployment, arg_min(get_deployment_hash(image_id), (arrived_at, image_id)) AS deployment_hash
FROM predictions
GROUP BY ALL
ORDER BY min(arrived_at), deployment
