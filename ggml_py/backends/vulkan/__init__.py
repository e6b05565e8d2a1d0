"""The Vulkan target: kernels generated as SPIR-V, which ggml runs as the nodes of a graph."""
