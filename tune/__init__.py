"""Hyperparameter sweeps over any recipe."""
