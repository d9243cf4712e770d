-- Identifies a model's report. It stays the same when the row is revised, adopted or moved to a `past_` table.
-- Clearance ids hold its hash, so it is a stored format.
CREATE TEMP MACRO build_evidence_key(route, model_version, boxes_id, label) AS
    concat_ws('/', if(route = 'detector', NULL, model_version), boxes_id, label)
