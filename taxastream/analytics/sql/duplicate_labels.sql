-- One row per human label that repeats, under another spelling, the taxon of another label of its image.
CREATE TEMP TABLE duplicate_labels (label_id TEXT)
