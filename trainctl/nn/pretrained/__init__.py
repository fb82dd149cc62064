"""Models in the `transformers` format: fetching them, and describing each family as ordinary layers.

Nothing here is imported unless a network has a `pretrained` layer.
"""
