"""Seeded random graphs. Each module but `draft` has moves that reach one kind of fusion."""
