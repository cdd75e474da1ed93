"""How values become bytes: encoding, hashing, signing and encryption. These formats are stored."""
