"""What the lowerings of several families of operators have in common."""
