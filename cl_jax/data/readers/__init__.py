"""Each format has one reader. A reader returns a data frame or arrays, and knows nothing of learning."""
