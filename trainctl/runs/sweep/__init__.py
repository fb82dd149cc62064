"""Searching for the settings with the best validation score. Every trial is an ordinary run."""
