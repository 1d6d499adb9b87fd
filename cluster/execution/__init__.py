"""Running stages on Ray Core, Data and Train."""
