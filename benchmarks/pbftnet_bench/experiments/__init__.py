"""Scoring rules against attacks, through the product's own code and without the network."""
