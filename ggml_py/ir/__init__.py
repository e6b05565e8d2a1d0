"""The trace: a graph of a few dozen primitives over symbolic sizes. It knows numpy, and nothing of devices."""
