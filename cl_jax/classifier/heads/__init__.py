"""The classifiers that follow from sums. Each published head is one file, which experiments use too."""
