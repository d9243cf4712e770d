-- One row per pair of comparable cells of one site and depth layer, with their Bray-Curtis dissimilarity.
--
-- requires: cells, comparable_cells, community_amounts
-- parameters: should_compare_all_pairs
WITH ordered_cells AS (
    SELECT *, dense_rank() OVER (ORDER BY site, depth_min_m, depth_max_m) AS series_index,
           row_number() OVER (ORDER BY cell_id) AS cell_index
    FROM cells SEMI JOIN comparable_cells USING (cell_id) WHERE period NOT NULL),
cell_pairs AS (
    SELECT earlier.*, later.period AS other_period, later.cell_id AS other_cell_id
    FROM ordered_cells earlier
    JOIN ordered_cells later
        ON earlier.series_index = later.series_index
        AND if($should_compare_all_pairs, later.cell_index > earlier.cell_index,
               later.cell_index = earlier.cell_index + 1)),
-- With no effort to put two cells on one scale, only their shares can be compared.
amounts AS (
    SELECT *, coalesce(amount / nullif(sum(amount) OVER (PARTITION BY cell_id), 0), 0) AS share
    FROM community_amounts WHERE amount NOT NULL)
SELECT site, period, other_period, depth_min_m, depth_max_m,
       round(if(bool_and(earlier.is_rate AND later.is_rate),
                sum(abs(earlier.amount - later.amount)) / nullif(sum(earlier.amount + later.amount), 0),
                sum(abs(earlier.share - later.share)) / nullif(sum(earlier.share + later.share), 0)),
             12) AS bray_curtis,
       if(bool_and(earlier.is_rate AND later.is_rate), any_value(earlier.basis), 'shares') AS basis
FROM cell_pairs
JOIN amounts earlier USING (cell_id)
JOIN amounts later ON later.cell_id = other_cell_id AND later.taxon_id = earlier.taxon_id
GROUP BY site, period, other_period, depth_min_m, depth_max_m, cell_id, other_cell_id
ORDER BY cell_id, other_cell_id
