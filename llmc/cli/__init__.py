"""The `llmc` command: parses and prints, nothing else."""
