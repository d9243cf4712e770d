"""Image files: their structure, hashes and decoding, and the preprocessing of model inputs."""
