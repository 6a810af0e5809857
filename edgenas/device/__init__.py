"""Profiles, hardware detection, and the memory guard with its sensors."""
