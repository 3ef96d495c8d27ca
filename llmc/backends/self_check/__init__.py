"""Evidence that this machine computes correctly: a sample model, held to a formula in float64."""
