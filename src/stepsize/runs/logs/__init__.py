"""From files to runs. Each file format gives a `Table`; one table of column names serves every tool."""
