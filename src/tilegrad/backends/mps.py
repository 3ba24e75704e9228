"""There is no device for Apple's Metal."""

__all__ = ["is_available"]


def is_available() -> bool:
    return False
