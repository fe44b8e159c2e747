"""The simple rivals that the other methods are measured against."""
