"""Exact mode and FSDP, and what strategies are made of. parallel.py says what a strategy is."""
