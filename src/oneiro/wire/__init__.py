"""Message encodings and clients. None runs code from a message, and none needs torch."""
