-- One row per image that gets a status.
--
-- requires: requested_images, burst_frames, deployment_images
CREATE TEMP VIEW scoped_images AS
FROM requested_images UNION ALL FROM burst_frames UNION ALL FROM deployment_images
