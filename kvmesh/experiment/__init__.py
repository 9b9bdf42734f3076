"""`kvmesh experiment`: what the cache saves a live fleet, and why."""
