from pbftnet_cli.command import Command

TITLE = "Use an application"
COMMANDS = {
    "submit": Command("calls:submit", "Execute a request, given as JSON.", takes_negatives=True),
    "query": Command("calls:query", "Read the state, with JSON.", takes_negatives=True),
    "watch": Command("watch:watch", "Print the application's notices, as JSON."),
    "gateway": Command("gateway:gateway", "Serve HTTP and JSON under a client's key."),
    "kv": Command("kv:app", "Use the default key-value application."),
}
