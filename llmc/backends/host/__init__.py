"""What the targets whose logits arrive on the host share: sampling, and the rest of a step round its graph."""
