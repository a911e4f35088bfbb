"""The parts of scheduling that only the CPU needs."""
