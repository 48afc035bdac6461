"""One POST over a kept-alive connection: direct on h11, or on httpx2 where the environment sets a proxy."""
