"""Rewrites for small modules that any model may have."""
