"""A KV block store that replicas of a model share through Redis, gRPC and NIXL."""
