"""Attribution of a model's output to its inputs."""
