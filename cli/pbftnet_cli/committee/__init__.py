from pbftnet_cli.command import Command

TITLE = "Run a committee"
COMMANDS = {
    "init": Command("founding:init", "Make a committee file and its keys in one folder."),
    "keygen": Command("founding:keygen", "Make one key, and print the part to share."),
    "assemble": Command("founding:assemble", "Build a committee file from public parts."),
    "node": Command("node:node", "Run one node."),
    "up": Command("node:up", "Run every node of this folder, until Ctrl-C."),
    "status": Command("status:status", "Show who leads, who lags and who is unreachable."),
    "dashboard": Command("dashboard:dashboard", "Show the committee and its tasks in a browser."),
    "member": Command("member:app", "Change the members or clients of a running committee."),
    "upgrade": Command("member:upgrade", "Switch the committee to a new version of its rules."),
    "backup": Command("history:backup", "Save the committee's state in one file."),
    "inspect": Command("history:inspect", "Show what a data folder or a backup holds."),
    "replay": Command("history:replay", "Check that new code reproduces a node's history."),
    "verify": Command("verify:verify", "Check a receipt against the committee file, offline."),
}
