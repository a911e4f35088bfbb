"""A loaded model on a device: what sessions, the tools and the server all run."""
