"""numpy, for what no other back end runs."""
