"""Parameters, layers, networks and modules."""
