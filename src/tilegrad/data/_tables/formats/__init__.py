"""Readers of CSV files, Parquet files and workbooks. Each gives a `Table` of text."""
