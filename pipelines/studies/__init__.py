"""Recipes turned into graphs of stages."""
