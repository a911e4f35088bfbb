"""What `batch` and `serve` share: a worker's model, and runs that many feeds take together."""
