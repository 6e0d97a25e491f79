"""`label`: a local page on which a person marks what happened in each episode."""
