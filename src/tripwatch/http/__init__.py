"""Guarding HTTP clients: `tripwatch.http.httpx`, `.requests` and `.aiohttp`."""
