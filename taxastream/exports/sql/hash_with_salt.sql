-- An id that is unique to the workspace, and against which a guess at `part` cannot be checked.
--
-- requires: hash_parts
-- parameters: workspace_salt
CREATE TEMP MACRO hash_with_salt(part) AS hash_parts([$workspace_salt, part])
