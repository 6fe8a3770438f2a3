from pbftnet_cli.command import Command

TITLE = "Chain, accounts and money"
COMMANDS = {
    "devnet": Command("commands:devnet", "Run a local Ethereum chain."),
    "deploy": Command("commands:deploy", "Put the committee's contracts on the chain."),
    "discover": Command("commands:discover", "Write a committee file from the chain."),
    "account": Command("account:app", "Make chain keys, and look at accounts."),
    "admit": Command("commands:admit", "Vote to admit or remove publishers and trainers."),
    "claim": Command("commands:claim", "Withdraw what an account has earned."),
    "reputation": Command("commands:reputation", "Show trainers' reputations."),
}
