-- One row per cell, with the facts that all its taxa share.
--
-- requires: cells, tallies, cell_draws, partly_audited_cells, add_cell_id
-- parameters: concentration_unit, unclassified_label
CREATE TEMP TABLE cell_summaries AS
WITH image_summaries AS (
    SELECT cell_id, list_sort(list(DISTINCT model_version) FILTER (model_version != '')) AS model_version_list,
           sum(prediction_count) FILTER (NOT is_human_label) AS unlabelled_count,
           bool_and(is_validated) AS is_validated,
           bool_and(is_incomplete) OR bool_or(is_incomplete AND is_camera) AS is_incomplete,
           bool_or(is_out_of_domain) AS has_out_of_domain,
           bool_or(model_version = '') AS has_backlog,
           bool_or(label = $unclassified_label) AS has_unclassified
    FROM add_cell_id(tallies)
    GROUP BY ALL),
answer_counts AS (SELECT cell_id, sum(answer_count)::BIGINT AS answer_count FROM cell_draws GROUP BY ALL)
SELECT cells.*, model_version_list,
       array_to_string(model_version_list, ' ') AS model_versions,
       coalesce(len(model_version_list) > 1, false) AS mixed_models,
       coalesce(unlabelled_count, 0) AS unlabelled_count,
       effort NOT NULL OR is_incomplete IS NOT TRUE AS is_complete,
       has_out_of_domain IS TRUE AS has_out_of_domain,
       has_backlog IS TRUE AS has_backlog,
       has_unclassified IS TRUE AS has_unclassified,
       CASE WHEN effort IS NULL THEN NULL WHEN is_camera THEN 'trap-days' ELSE 'litres' END AS effort_unit,
       CASE WHEN effort IS NULL THEN NULL
            WHEN is_camera THEN 'events per 100 trap-days'
            ELSE $concentration_unit END AS unit,
       coalesce(answer_count, 0) AS audited,
       CASE WHEN NOT is_sampled THEN NULL
            WHEN is_validated THEN 'validated'
            WHEN answer_count IS NULL OR has_unclassified THEN 'uncorrected'
            WHEN cell_id IN (FROM partly_audited_cells) THEN 'partly audited'
            ELSE 'audited' END AS correction
FROM cells LEFT JOIN image_summaries USING (cell_id) LEFT JOIN answer_counts USING (cell_id)
