"""The whole platform on one machine: a chain, a committee, a publisher and trainers."""
