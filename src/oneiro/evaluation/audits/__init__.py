"""`audit`: testing world models on held-out episodes, and a student on its teacher's."""
