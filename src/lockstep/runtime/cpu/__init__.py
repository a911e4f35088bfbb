"""Runs Programs on the host's processor."""
