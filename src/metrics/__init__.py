"""Scorers: plain functions over plain data."""
