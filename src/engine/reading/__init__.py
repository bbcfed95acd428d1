"""From datasets to batches: orders, loader workers, streams, and the transfer to the device."""
