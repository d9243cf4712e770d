-- One row per model version and label that is tallied or that a used model has learned, with its taxon at the
-- selected rank.
CREATE TEMP TABLE resolved_labels (
    model_version TEXT,
    label TEXT,
    taxon_id INT,
    species TEXT,  -- The name by which frames are grouped into events.
    kind TEXT,
    is_sensitive BOOL,
    measure_factor DOUBLE,  -- What one image adds to the selected measure. Null if that is unknown.
    is_learned BOOL,
    taxon TEXT,
    rank TEXT,
    path TEXT,  -- The taxon's ancestors and name. It distinguishes two taxa of one name.
    lineage TEXT  -- The same for its deepest ranked taxon. A prefix shows that one taxon contains another.
)
