"""What runs a plan's dispatches. Each back end lowers the nodes that it can run to kernels, and runs those."""
