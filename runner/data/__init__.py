"""From a dataset or stream to the micro-batches of one rank, the same samples on any topology."""
