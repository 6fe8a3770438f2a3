"""One application at several points of its life."""

import time

import pbftnet


class Bank(pbftnet.Application):
    """A request is a payment's number. Its reply shows nothing of the state."""

    def __init__(self):
        self.payments = self.numbers = self.fees = 0

    def fee(self, context):
        return 0

    def execute(self, request, context):
        if request < 0:
            raise pbftnet.Reject("no such payment")
        self.payments, self.numbers = self.payments + 1, self.numbers + request
        self.fees += self.fee(context)
        return [context.index, context.version]

    def query(self, request, context):
        return self.snapshot()

    def snapshot(self):
        return {"payments": self.payments, "numbers": self.numbers, "fees": self.fees}

    def restore(self, state):
        vars(self).update(state)


class WithBothVersions(Bank):
    version, oldest_version = 2, 1

    def fee(self, context):
        return int(context.version >= 2)


class WithOnlyTheNew(WithBothVersions):
    oldest_version = 2


class WithAnUndeclaredFee(Bank):
    def fee(self, context):
        return 1


class Slow(Bank):
    def fee(self, context):
        time.sleep(0.3)
        return 0


def reference(application):
    return f"{__name__}:{application.__name__}"
