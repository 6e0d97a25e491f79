"""The plain networks' mathematics, rearranged for speed. Nothing here can be trained."""
