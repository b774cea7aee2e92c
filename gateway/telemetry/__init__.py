"""Metrics, logs and traces. One `Report` for each request feeds all three."""
