"""The runtime's native half, which is generated and stored with each Program."""
