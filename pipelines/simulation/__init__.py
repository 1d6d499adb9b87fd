"""Smoke sources: the solver and FDS, and their renders and outlines."""
