-- One row per frame that the file lists.
--
-- requires: frame_paths, unchecked_empty_frames, unclassified_frames
CREATE TEMP VIEW listed_frames AS
FROM frame_paths ANTI JOIN unchecked_empty_frames USING (image_id) ANTI JOIN unclassified_frames USING (image_id)
