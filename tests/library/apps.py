import asyncio

import pbftnet


class Counter(pbftnet.Application):
    total = 0

    def execute(self, request, context):
        self.total += request
        return self.total

    def query(self, request, context):
        return self.total

    def snapshot(self):
        return self.total

    def restore(self, state):
        self.total = state


class Toolbox(pbftnet.Application):
    """Requests are [verb, argument]."""

    def __init__(self):
        self.items = []

    def execute(self, request, context):
        verb, argument = request
        if verb == "reject":
            raise pbftnet.Reject(argument)
        if verb in ("append", "checked"):
            self.items.append(argument)
            return self.items
        return self.query(request, context)

    def query(self, request, context):
        verb, argument = request
        return {
            "echo": lambda: argument,
            "zeros": lambda: bytes(argument),
            "set": lambda: {argument},
            "items": lambda: self.items,
            "context": lambda: [
                *(context.client, context.member),
                *(context.sequence, context.index, context.timestamp),
            ],
        }[verb]()

    def needs_validation(self, request):
        return request[0] == "checked"

    async def validate(self, request):
        await asyncio.sleep(0.01)
        return request[1] > 0

    def snapshot(self):
        yield from self.items

    def restore(self, state):
        self.items = list(state)


class Length(Counter):
    def execute(self, request, context):
        return super().execute(len(request), context)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)
