"""Records array code as a graph that the worker can run."""
