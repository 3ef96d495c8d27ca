"""What the targets whose logits arrive on the host share: all of a step but its graph."""
