from pbftnet_cli.command import Command

TITLE = "Use an application"
COMMANDS = {
    "kv": Command("kv:app", "Use the default key-value application."),
}
