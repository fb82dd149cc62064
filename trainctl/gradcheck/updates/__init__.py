"""The check of a config's own updates: its program, on its data, against float64."""
