"""A ledger that several banks keep together, though they do not trust each other.

Every rule is enforced here, on every node, against `context.client`: the name of the key that
signed the request. So a bank gains nothing by changing its own service or its own node.
"""

import pbftnet

ISSUER = "treasury"


class Ledger(pbftnet.Application):
    """An account is named `client/name`. Only that client opens it, reads it or pays from it."""

    def __init__(self):
        self.balances = {}

    def execute(self, request, context):
        # Nothing is rolled back, so each case finishes its checks before its first change.
        match request:
            case {"op": "open", "account": str(account)}:
                check_owner(account, context)
                return self.balances.setdefault(account, 0)
            case {"op": "issue", "to": str(payee), "amount": amount}:
                if context.client != ISSUER:
                    raise refusal("forbidden", f"only {ISSUER} issues money")
                self.check_payment(payee, amount)
                self.balances[payee] += amount
                return context.index
            case {"op": "transfer", "from": str(payer), "to": str(payee), "amount": amount}:
                check_owner(payer, context)
                self.check_payment(payee, amount)
                if self.balance(payer) < amount:
                    raise refusal("conflict", f"{payer} holds too little")
                self.balances[payer] -= amount
                self.balances[payee] += amount
                return context.index
        raise refusal("invalid", "the operations are open, issue and transfer")

    def query(self, account, context):
        check_owner(account, context)
        return self.balance(account)

    def snapshot(self):
        return self.balances

    def restore(self, state):
        self.balances = state

    def balance(self, account):
        if account not in self.balances:
            raise refusal("missing", f"there is no account {account}")
        return self.balances[account]

    def check_payment(self, payee, amount):
        if type(amount) is not int or amount <= 0:
            raise refusal("invalid", "an amount is a positive whole number")
        self.balance(payee)


def check_owner(account, context):
    if not (isinstance(account, str) and account.startswith(f"{context.client}/")):
        raise refusal("forbidden", f"that account is not one of {context.client}'s")


def refusal(kind, detail):
    return pbftnet.Reject({"kind": kind, "detail": detail})
