-- One row per deployment with too many unread video clips or frames for a rate. The time of an unread file
-- is unknown, so it affects every period of its deployment.
--
-- requires: rejects, unrestricted_predictions, declared_sites, find_open_rejects
-- parameters: reject_heavy_deployments, unread_video_reason, max_rejected_share
-- build if: reject_heavy_deployments
-- empty columns: deployment TEXT, clip_count BIGINT, frame_count BIGINT
CREATE TEMP TABLE unread_inputs AS
WITH site_rejects AS (FROM rejects WHERE deployment IN $reject_heavy_deployments),
site_predictions AS NOT MATERIALIZED (
    FROM unrestricted_predictions WHERE deployment IN $reject_heavy_deployments),
unread_counts AS (
    SELECT deployment, count(*) FILTER (reason IS NOT DISTINCT FROM $unread_video_reason) AS clip_count,
           count(*) - clip_count AS frame_count
    FROM find_open_rejects(site_rejects, site_predictions)
    GROUP BY deployment)
SELECT deployment, clip_count, frame_count
FROM unread_counts
LEFT JOIN (SELECT deployment, count(*) AS read_count FROM site_predictions GROUP BY ALL) USING (deployment)
JOIN declared_sites USING (deployment)
WHERE (is_camera AND clip_count > 0)
    OR frame_count > coalesce(read_count, 0)
    -- A card often ends with one or two frames that an empty battery truncated.
    OR (frame_count >= 3 AND frame_count > $max_rejected_share * (frame_count + read_count))
