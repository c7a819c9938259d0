"""Users' files of rows: CSV, workbooks, JSON, lines of text and Parquet."""
