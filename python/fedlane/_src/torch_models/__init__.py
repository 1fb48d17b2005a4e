"""Traces torch modules and losses. Only `model` may be imported without torch."""
