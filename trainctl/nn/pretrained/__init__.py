"""Models in the `transformers` format: fetching them, and describing each family as ordinary layers.

Only `layer` is imported for every network.
"""
