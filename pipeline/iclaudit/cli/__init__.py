"""The `iclaudit` command line, with one module for each subcommand."""
