"""Golden checks: record what a reference computes, and find the first place where an engine departs from it."""
