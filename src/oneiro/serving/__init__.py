"""The environment and policy servers, their sessions, and who may reach them."""
