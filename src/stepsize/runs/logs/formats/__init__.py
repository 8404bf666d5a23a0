"""One reader for each way of storing a log. Each returns a `Table`, or one for each run."""
