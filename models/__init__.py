"""Networks, losses, the plume solver, image formation and metrics. No Ray and no MLflow."""
