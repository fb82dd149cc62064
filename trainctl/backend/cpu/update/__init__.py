"""The steps that end a window: summing gradients over threads, contexts and ranks, and applying the optimizer."""
