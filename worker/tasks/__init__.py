"""What a worker does with its shards in `fit` and `fit-head`."""
