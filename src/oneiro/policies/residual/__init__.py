"""A bounded correction to the actions of a frozen base policy."""
