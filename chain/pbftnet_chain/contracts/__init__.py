"""The Vyper contracts. `python -m pbftnet_chain.contracts` compiles them to the JSON files."""
