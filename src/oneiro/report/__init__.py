"""The HTML reports, the live dashboard and the labelling page."""
