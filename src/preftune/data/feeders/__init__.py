"""One feeder for each way in which a model reads a row."""
