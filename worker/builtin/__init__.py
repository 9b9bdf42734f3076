"""The built-in engine: transformers models over a kvmesh store, behind OpenAI's API."""
