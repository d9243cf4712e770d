"""Embeddings of the stored images: their store and index, similarity search and clustering."""
