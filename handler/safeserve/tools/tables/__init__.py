"""Users' files of rows: CSV, TSV, JSON Lines and Parquet."""
