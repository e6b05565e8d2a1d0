"""oneDNN for the CPU's large convolutions and matmuls, and for the elementwise work that follows them."""
