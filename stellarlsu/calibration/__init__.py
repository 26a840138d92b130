"""Adapting a fitted pipeline to another instrument and label scale, from a few labeled stars."""
