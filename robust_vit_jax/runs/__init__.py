"""The only code that knows a work directory's files: its config, checkpoints and metrics."""
