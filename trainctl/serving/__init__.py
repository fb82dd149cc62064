"""A model behind HTTP. Needs the extra `serve`."""
