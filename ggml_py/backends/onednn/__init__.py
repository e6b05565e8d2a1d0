"""oneDNN for the CPU's large convolutions and products, and for the elementwise work that follows them."""
