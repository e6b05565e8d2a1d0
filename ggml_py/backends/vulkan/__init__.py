"""The Vulkan target: kernels generated as SPIR-V, dispatched from commands that are recorded once."""
