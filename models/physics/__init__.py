"""The plume solver, smoke volumes and image formation."""
