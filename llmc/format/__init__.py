"""What an engine folder and a step consist of: the manifest, the graph, its signature and the batch."""
