"""Readers of COCO files and images."""
