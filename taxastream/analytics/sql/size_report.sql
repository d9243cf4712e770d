-- One row per cell, taxon and size class. The size is the diameter of a circle with the object's area, and
-- each doubling has two classes.
--
-- requires: sightings, label_taxa, reported_taxa, cells, add_cell_id
WITH class_tallies AS (
    SELECT site, period, depth_min_m, depth_max_m, taxon_id,
           floor(2 * log2(diameter_px * pixel_um)) AS size_class,
           count(*) AS image_count, round(sum(weight), 6) AS total_weight
    FROM sightings JOIN label_taxa USING (model_version, label)
    WHERE diameter_px * pixel_um > 0 AND is_first_of_label AND NOT is_camera
    GROUP BY ALL)
SELECT site, period, taxon, rank, kind, depth_min_m, depth_max_m,
       2 ** (size_class / 2) AS from_um, 2 ** ((size_class + 1) / 2) AS to_um,
       image_count AS count, total_weight / effort AS abundance,
       if(abundance IS NULL, NULL, 'images per litre') AS unit
FROM add_cell_id(class_tallies)
JOIN (SELECT cell_id, effort FROM cells) USING (cell_id)
JOIN reported_taxa USING (taxon_id)
ORDER BY cell_id, taxon, taxon_id, size_class
