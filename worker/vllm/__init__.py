"""vLLM as the engine: a child process, with the connector inside it."""
