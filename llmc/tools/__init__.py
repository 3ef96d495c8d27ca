"""Programs over the layers below: bench, inspect, eval, doctor and export."""
