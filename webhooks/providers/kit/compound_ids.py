"""Event IDs for providers that give no single field to tell events apart."""


def compound_id(*parts: str) -> str:
    """``parts`` escaped and joined by colons. These IDs are stored, so this can never change."""
    return ":".join(part.replace("%", "%25").replace(":", "%3A") for part in parts)
