"""The front door: it chooses a replica for each request, and proxies to it."""
