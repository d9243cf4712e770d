-- One row: whether two frames would have one path, if all paths started from `directory`.
--
-- requires: frame_sources, make_relative_path
-- parameters: directory
SELECT count(*) > 0
FROM (SELECT make_relative_path(source, is_absolute, $directory, '') AS path
      FROM frame_sources GROUP BY path HAVING count(*) > 1)
