"""The roll call, which names a rank that has failed or hangs, and all that serves it."""
