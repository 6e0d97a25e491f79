"""What the large vision-language-action policies share."""
