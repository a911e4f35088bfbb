"""What lockstep reads from disk and keeps there: models' bytes, the cache and engines."""
