"""What every other layer shares: errors, files, lazy weights, batches and the manifest."""
