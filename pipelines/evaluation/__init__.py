"""Frame and alarm metrics, thresholds and confidence intervals."""
