from pbftnet_cli.command import Command

TITLE = "Test and measure"
COMMANDS = {
    "simulate": Command("simulate:simulate", "Run the protocol under seeded faults."),
    "bench": Command("bench:bench", "Measure throughput and latency on real nodes.", "all"),
}
