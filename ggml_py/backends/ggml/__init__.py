"""ggml's own operators, where they are fast and exact."""
