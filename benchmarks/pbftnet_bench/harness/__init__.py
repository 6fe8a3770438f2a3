"""Running nodes under load and faults."""
