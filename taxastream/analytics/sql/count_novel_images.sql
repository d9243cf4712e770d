-- One row per combination of a relation's columns other than `novelty`, with its scored and novel images.
--
-- parameters: novelty_threshold
CREATE TEMP MACRO count_novel_images(relation_name) AS TABLE
SELECT * EXCLUDE (novelty), count(novelty) AS scored_count,
       count(*) FILTER (novelty > $novelty_threshold) AS novel_count
FROM query_table(relation_name)
GROUP BY ALL
