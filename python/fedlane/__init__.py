"""Federated-learning simulation: a TensorFlow Federated style API on a C++ worker."""
