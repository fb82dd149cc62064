"""What a run keeps on disk: its folder, models and checkpoints."""
