"""Language models: Llama-shaped files with seeded weights, and the time of a token."""
