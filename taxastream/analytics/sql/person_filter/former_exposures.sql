-- One row per duplicate that was merged into a scoped image. Its `past_` rows remain under `former_id`.
--
-- requires: image_aliases
-- fragments: is_scoped_exposure
CREATE TEMP TABLE former_exposures AS
SELECT DISTINCT get_base_id(alias_id) AS former_id, get_base_id(image_id) AS exposure_id
FROM image_aliases
WHERE former_id != exposure_id AND {is_scoped_exposure}
