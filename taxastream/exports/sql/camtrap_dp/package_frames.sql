-- `timed_frames` with each frame's `media_id`, which has no hash of a blurred deployment's name.
--
-- requires: timed_frames, shared_base_ids, hash_with_salt
CREATE TEMP VIEW package_frames AS
SELECT *,
       CASE WHEN NOT is_blurred THEN image_id
            WHEN get_base_id(image_id) IN (FROM shared_base_ids)
                THEN get_base_id(image_id) || '-' || left(hash_with_salt(image_id), 8)
            ELSE get_base_id(image_id) END AS media_id
FROM timed_frames
