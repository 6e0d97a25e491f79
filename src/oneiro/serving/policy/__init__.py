"""`serve policy`: one policy behind openpi's WebSocket and RPent's methods."""
