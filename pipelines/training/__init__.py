"""The training stages, and the samples that they feed to the one loop."""
