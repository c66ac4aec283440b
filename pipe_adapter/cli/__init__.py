"""The ``pipe-adapter`` command: one module for each subcommand."""
