-- One row per published frame with a time. `status` says why it is not public, and is null if it is. A camera may
-- burn its location into the picture, so no frame of a blurred deployment is public.
--
-- requires: published_sightings, nonpublic_images, package_deployments, format_iso_time
-- parameters: media_mode
CREATE TEMP TABLE timed_frames AS
WITH frames AS (
    SELECT image_id, deployment, local_time, source, status, is_file_allowed
    FROM published_sightings LEFT JOIN nonpublic_images USING (image_id)
    WHERE is_first_of_image AND local_time NOT NULL)
SELECT image_id, package_deployment_id, local_time, format_iso_time(local_time, utc_offset) AS iso_time, is_blurred,
       if(is_blurred, 'blurred', frames.status) AS status,
       coalesce(frames.status = 'possible_person', false) AS may_show_person,
       if(is_blurred, NULL, parse_filename(source)) AS file_name,
       CASE $media_mode WHEN 'safe' THEN NOT is_blurred AND coalesce(is_file_allowed, true)
                        WHEN 'all' THEN true
                        ELSE false END AS is_copied
FROM frames
ASOF JOIN package_deployments span ON span.deployment = frames.deployment AND frames.local_time >= span.starts_at
