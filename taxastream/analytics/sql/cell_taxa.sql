-- One row per requested cell, with the ids of the taxa that an audit estimates there.
--
-- requires: cells, site_taxa, reported_taxa
-- parameters: cell_ids
SELECT cell_id, list(taxon_id ORDER BY taxon_id) AS taxon_ids
FROM cells JOIN site_taxa USING (site)
ANTI JOIN (FROM reported_taxa WHERE kind = 'unclassified') USING (taxon_id)
WHERE cell_id IN (SELECT unnest($cell_ids::BIGINT[]))
GROUP BY ALL
