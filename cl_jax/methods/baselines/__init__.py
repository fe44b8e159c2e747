"""These methods are the simple rivals that the others are measured against."""
