"""Synthesis of labelled smoke frames from smoke-free backgrounds."""
