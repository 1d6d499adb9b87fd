"""Every detector, behind one interface."""
