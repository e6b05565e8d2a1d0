"""Running plans: finding or compiling one, giving a run its execution context, and the caches."""
