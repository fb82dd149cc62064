"""What every package needs: errors, shapes, examples and typed settings."""
