-- One row per observed scientific name, under the keys of the descriptor's `taxonomic`.
--
-- requires: scientific_taxa, observed_labels
SELECT name AS scientificName, name_id AS taxonID, rank AS taxonRank,
       kingdom, phylum, "class", "order", family, genus
FROM scientific_taxa SEMI JOIN observed_labels USING (name)
ORDER BY scientificName
