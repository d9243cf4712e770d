-- One row per image whose file an earlier export holds.
CREATE TEMP TABLE exported_base_ids (base_id TEXT)
