"""Building a model that no rank can hold: its weights are read or made only as shards."""
