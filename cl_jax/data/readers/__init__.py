"""One reader for each format. A reader returns a data frame or arrays, and knows nothing of learning."""
