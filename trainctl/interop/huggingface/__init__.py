"""Models back in the `transformers` format. Reading that format is in `pretrained/`."""
