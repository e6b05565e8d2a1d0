"""ggml in its own terms and axis order, with lifetimes managed and every call checked."""
