"""NVIDIA GPUs, through the driver alone: graphs become kernel launches on one stream, replayed as CUDA graphs."""
