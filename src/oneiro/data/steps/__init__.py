"""Step records: what each command of a served or evaluated episode did, for people to watch."""
