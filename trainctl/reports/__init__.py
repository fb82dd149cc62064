"""What is told about configs and runs: summary, profile, compare and report."""
