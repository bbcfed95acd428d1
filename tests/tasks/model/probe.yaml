_target_: probe.network
dropout: 0.1
