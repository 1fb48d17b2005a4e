"""What a simulation needs beside its algorithm."""

from fedlane.simulation import datasets

__all__ = ["datasets"]
