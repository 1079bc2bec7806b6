"""What running source can reach: attributes, classes and modules."""
