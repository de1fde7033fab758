"""A module for each family and its relatives. Importing one registers it."""
