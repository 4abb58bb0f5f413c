"""Comparing a compiled graph with the user's Python, and with the traced graph run eagerly.

The Python is the reference for what a call returns and writes. The traced graph is the reference for the rest: its
gradients, and values that the Python keeps to itself.
"""
