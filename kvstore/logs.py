import logging

_PACKAGES = ("kvstore", "worker", "router", "kvmesh")


def configure_logging(part: str) -> None:
    """Show kvmesh's own messages on standard error, under the name of this part of the fleet."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter("{asctime} {part}: {message}", "%H:%M:%S", "{", defaults={"part": part})
    )
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
