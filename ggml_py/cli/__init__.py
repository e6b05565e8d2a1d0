"""The `ggml-py` command. Each subcommand is a module with `add_arguments` and `main`, which returns a `Report`."""
