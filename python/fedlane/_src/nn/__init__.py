"""The layer functions of `fl.nn`."""
