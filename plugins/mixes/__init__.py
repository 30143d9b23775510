"""Blends of two examples."""
