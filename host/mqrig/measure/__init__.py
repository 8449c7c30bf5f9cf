"""Measurements of a node. They return data and never print."""
