-- The rows of a relation with a site, depth layer and period, each with its `cell_id`.
--
-- requires: cells
CREATE TEMP MACRO add_cell_id(relation_name) AS TABLE
SELECT item.*, cell_id
FROM query_table(relation_name) item
JOIN cells
    ON item.site IS NOT DISTINCT FROM cells.site
    AND item.depth_min_m IS NOT DISTINCT FROM cells.depth_min_m
    AND item.depth_max_m IS NOT DISTINCT FROM cells.depth_max_m
    AND item.period IS NOT DISTINCT FROM cells.period
