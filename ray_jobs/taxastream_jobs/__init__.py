"""Work that runs on Ray and ends."""
