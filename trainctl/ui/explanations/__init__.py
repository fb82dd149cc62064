"""Draws attributions: in the terminal, as an HTML page or as a PNG image."""
