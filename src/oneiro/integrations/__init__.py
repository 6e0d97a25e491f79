"""Other projects' released world models: their files, networks and rules."""
