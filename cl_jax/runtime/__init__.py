"""Devices, signals, progress and other processes: what any long job needs."""
