"""Readers of public datasets and their file formats."""
