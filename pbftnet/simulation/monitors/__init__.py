"""The promises that are checked, from outside the replicas, as a simulation runs."""
