-- One row per cell and draw with an audit answer in that cell. Without audits, planning the requirements
-- would add a tenth of a second to every count.
--
-- requires: labelled_images, drawn_images
-- build if: has_audits
-- empty columns: cell_id BIGINT, draw TEXT, drawn_at TIMESTAMPTZ, since TEXT, until TEXT, answer_count BIGINT
-- empty columns: deployment_names TEXT[]
CREATE TEMP TABLE cell_draws AS
SELECT cell_id, draw, drawn_at, since, until, count(*) AS answer_count,
       list(DISTINCT deployment) AS deployment_names
FROM labelled_images JOIN drawn_images USING (image_id)
WHERE is_answer
GROUP BY ALL
