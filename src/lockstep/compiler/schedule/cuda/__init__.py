"""The parts of scheduling that only the GPU needs."""
