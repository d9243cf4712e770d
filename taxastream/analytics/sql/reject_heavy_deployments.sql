-- One row per deployment whose rejects may make it incomplete. The scanned images are a lower bound of a
-- deployment's images, so no incomplete deployment is missed.
--
-- requires: rejects, declared_sites, received_counts, is_scanned_deployment
-- parameters: unread_video_reason, max_rejected_share
SELECT deployment
FROM rejects
JOIN declared_sites USING (deployment)
LEFT JOIN (SELECT deployment, sum(received_count) AS read_count FROM received_counts GROUP BY ALL)
    USING (deployment)
WHERE is_scanned_deployment(deployment) AND (is_camera OR daily_effort NOT NULL)
GROUP BY deployment, read_count
HAVING bool_or(is_camera AND reason IS NOT DISTINCT FROM $unread_video_reason)
    OR count(*) > $max_rejected_share * (coalesce(read_count, 0) + count(*))
