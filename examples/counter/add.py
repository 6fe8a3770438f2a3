"""Add a number to the counter that the daemons of ./pbftnet.toml keep, and print the total."""

import asyncio
import sys

import pbftnet


async def main(amount):
    async with pbftnet.connect("pbftnet.toml") as client:
        print(await client.submit(amount))


asyncio.run(main(int(sys.argv[1])))
