"""The `tokensweep` command: a module per subcommand."""
