"""Devices, hosts, memory, signals and progress messages."""
