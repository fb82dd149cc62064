"""Models in the `transformers` format, and how they want their text and images."""
