-- One row per label that people have given to images of some deployments, with their number and a hierarchy that
-- came with it. The deployments are matched by the hash in the image id, which saves a join.
--
-- requires: current_labels
-- parameters: deployment_hashes
SELECT label, max(hierarchy) AS hierarchy, count(*) AS image_count
FROM current_labels
WHERE list_contains($deployment_hashes::TEXT[], get_deployment_hash(image_id))
GROUP BY label
ORDER BY label
