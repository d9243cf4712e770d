-- One row per audited cell with unlabelled images that none of its draws could have taken.
--
-- requires: tallies, cell_draws, add_cell_id, could_be_drawn
-- build if: has_audits
-- empty columns: cell_id BIGINT
CREATE TEMP TABLE partly_audited_cells AS
SELECT DISTINCT cell_id
FROM (SELECT cell_id, arrived_at, coalesce(haul_time, local_time) AS sampled_at
      FROM add_cell_id(tallies)
      WHERE NOT is_human_label AND cell_id IN (SELECT cell_id FROM cell_draws)) tally
ANTI JOIN cell_draws
    ON tally.cell_id = cell_draws.cell_id AND could_be_drawn(sampled_at, arrived_at, since, until, drawn_at)
