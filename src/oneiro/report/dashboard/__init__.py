"""The live dashboard: a page that follows a folder while another process writes it."""
