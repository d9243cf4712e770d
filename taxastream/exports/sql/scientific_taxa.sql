-- One row per scientific name. Two kingdoms may each have a genus of one name, so a column in which its labels
-- disagree is null.
--
-- requires: scientific_labels
CREATE TEMP TABLE scientific_taxa AS
SELECT name,
       if(min(name_id) = max(name_id), min(name_id), NULL) AS name_id,
       if(min(rank) = max(rank), min(rank), NULL) AS rank,
       if(min(kingdom) = max(kingdom), min(kingdom), NULL) AS kingdom,
       if(min(phylum) = max(phylum), min(phylum), NULL) AS phylum,
       if(min("class") = max("class"), min("class"), NULL) AS "class",
       if(min("order") = max("order"), min("order"), NULL) AS "order",
       if(min(family) = max(family), min(family), NULL) AS family,
       if(min(genus) = max(genus), min(genus), NULL) AS genus
FROM scientific_labels
WHERE name NOT NULL
GROUP BY name
