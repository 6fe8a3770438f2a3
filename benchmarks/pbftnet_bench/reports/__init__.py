"""Tables, plots and JSON from what was measured."""
