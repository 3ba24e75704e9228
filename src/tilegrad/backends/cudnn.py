"""cuDNN is never used. Results always repeat, and float32 keeps all its digits."""

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "is_available"]

allow_tf32 = benchmark = enabled = False
deterministic = True


def is_available() -> bool:
    return False
