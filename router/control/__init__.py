"""The control record: adapter versions, tenants' keys, epochs and switches, for the whole fleet."""
