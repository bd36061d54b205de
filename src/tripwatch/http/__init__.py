"""Guarding HTTP clients: `tripwatch.http.httpx`, `.requests`, `.aiohttp` and `.botocore`."""
