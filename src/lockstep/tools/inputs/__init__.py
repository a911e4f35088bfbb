"""The one reader of the files in which people save a model's inputs."""
