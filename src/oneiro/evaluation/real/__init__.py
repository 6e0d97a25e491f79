"""`eval`: playing policies in real episodes, and saving what was measured."""
