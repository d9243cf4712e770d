-- One row per object that is exported. EcoTaxa refuses a row without an image.
--
-- requires: objects, stored_object_ids
CREATE TEMP VIEW exported_objects AS FROM objects SEMI JOIN stored_object_ids USING (image_id)
