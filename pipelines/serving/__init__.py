"""Loading, running and exporting trained models. Importing a module here does not start Ray."""
