"""lockstep on the GPU beside `torch.compile`, on networks with seeded weights."""
