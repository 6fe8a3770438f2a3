"""A member on asyncio: the protocol with a network, a disk and a clock around it."""
