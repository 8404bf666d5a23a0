"""The statistics of a search: arrays in and out, and no files, clocks or trials."""
