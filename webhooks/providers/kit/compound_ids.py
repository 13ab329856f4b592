"""Event IDs for senders that give no single field to tell events apart."""


def compound_id(*parts: str) -> str:
    """``parts`` joined by colons, so that no two lists give one ID. Stored: it can never change."""
    return ":".join(part.replace("%", "%25").replace(":", "%3A") for part in parts)
