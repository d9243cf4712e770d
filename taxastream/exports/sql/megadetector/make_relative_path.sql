-- An absolute path with `replacement` in place of `directory`. With no directory in common, a path keeps only its
-- last two parts, so that it reveals nothing about the machine.
CREATE TEMP MACRO make_relative_path(source, is_absolute, directory, replacement) AS
    CASE WHEN NOT is_absolute THEN source
         WHEN len(directory) > 1 THEN replacement || source[len(directory) + 1:]
         ELSE replacement || regexp_extract(source, '([^/:]+/)?[^/]*$') END
