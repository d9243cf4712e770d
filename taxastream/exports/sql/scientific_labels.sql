-- One row per row of `label_taxa`, with the scientific `name` under which it is published, or null.
-- `implied_names` are the taxa that a sighting of it shows to be present.
CREATE TEMP TABLE scientific_labels (
    model_version TEXT, label TEXT, kind TEXT, is_vehicle BOOL, is_empty BOOL, is_learned BOOL,
    name TEXT, name_id TEXT, rank TEXT, implied_names TEXT[],
    kingdom TEXT, phylum TEXT, "class" TEXT, "order" TEXT, family TEXT, genus TEXT,
    cells_per_image DOUBLE, biovolume_um3 DOUBLE
)
