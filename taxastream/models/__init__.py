"""Model versions: their manifest, files, registry, network and metrics."""
