"""Muster: same answer, nothing lost, no silent hang, no waiting."""
