"""Bringing what earlier releases stored into today's formats. No other code knows an old format."""
