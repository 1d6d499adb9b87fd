"""The review page, and the endpoints for Prometheus and health checks."""
