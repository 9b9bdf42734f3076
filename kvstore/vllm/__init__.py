"""The parts of the vLLM connector, whose entry point is `kvstore.connector`."""
