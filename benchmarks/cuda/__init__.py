"""Networks with random weights, timed beside PyTorch on CUDA."""
