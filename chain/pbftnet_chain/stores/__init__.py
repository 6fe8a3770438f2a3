"""Where updates and models are kept, by their CIDs."""
