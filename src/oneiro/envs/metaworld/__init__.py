"""Meta-World's 50 tasks, in an interpreter of their own."""
