"""The array functions of `fl.ops`, written in terms of the worker's ops."""
