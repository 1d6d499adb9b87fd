"""Logging to MLflow, and serving its UI."""
