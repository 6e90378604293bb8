"""Every keyed choice is an ordering by HMAC-SHA-256, which no library upgrade can change."""

import hmac


def rank(key: bytes, purpose: str, item: str) -> bytes:
    """Sorting items by this shuffles them, independently for each purpose."""
    return hmac.digest(key, f"fedcip-text/1/{purpose}/{item}".encode(), "sha256")
