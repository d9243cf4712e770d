-- One row per frame with its relative path. If there is a `root_directory`, the frames outside it are omitted.
--
-- requires: frame_sources, base_directories, make_relative_path
-- parameters: root_directory
CREATE TEMP TABLE frame_paths AS
SELECT image_id,
       if($root_directory IS NULL,
          make_relative_path(source, is_absolute, directory, replacement),
          source[len($root_directory::TEXT) + 1:]) AS path
FROM frame_sources LEFT JOIN base_directories USING (deployment)
WHERE $root_directory IS NULL OR starts_with(source, $root_directory::TEXT)
