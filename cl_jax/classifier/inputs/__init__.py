"""From what a user gives to one row of numbers for each example."""
