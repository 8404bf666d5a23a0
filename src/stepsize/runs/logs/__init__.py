"""From files to runs. Each file format gives a `Table`; one table of column names serves every tool."""

from stepsize.extras import needs

with needs("logs"):
    import pandas  # noqa: F401  # Every module here needs it, so a missing extra is reported once.
