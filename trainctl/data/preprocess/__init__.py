"""Fits vocabularies, classes and scaling on the training split, and encodes any file with them."""
