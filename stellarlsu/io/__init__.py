"""File discovery, loading, grouping by star, text and label tables, and output files."""
