"""From a trace to running code: rewrite it, place each node, allocate, cache and run."""
