"""The hash that effects' keys, and the ids of Perdure's own interrupts, are made with."""

import hashlib
import json


def digest(*parts: object) -> str:
    """Hash JSON values. It must never change: open threads would send their effects again."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
