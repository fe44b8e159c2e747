"""Reading what earlier releases stored."""
