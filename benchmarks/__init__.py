"""Measurements against other runtimes, and the models that they and the tests use."""
