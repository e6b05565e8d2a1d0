"""The CPU target: ggml's operators where they are fast and exact, and numpy in the same arena for the rest."""
