-- The rows of media.csv, with every column of the 1.0.2 schema in its order.
--
-- requires: package_frames, copied_images
-- parameters: capture_method
CREATE TEMP VIEW camtrap_media AS
SELECT media_id AS mediaID,
       package_deployment_id AS deploymentID,
       $capture_method AS captureMethod,
       iso_time AS timestamp,
       coalesce(file_path, 'media/' || media_id || '.jpg') AS filePath,
       file_path NOT NULL AND status IS NULL AS filePublic,
       file_name AS fileName,
       if(filePath LIKE '%.png', 'image/png', 'image/jpeg') AS fileMediatype,
       NULL AS exifData,
       NULL AS favorite,
       if(file_path IS NULL, 'The file is not in this package.', NULL) AS mediaComments
FROM package_frames LEFT JOIN copied_images USING (image_id)
ORDER BY package_deployment_id, local_time, image_id
