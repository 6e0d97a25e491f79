"""`serve env`: a simulator for each session, behind RPent's method tables and our own."""
