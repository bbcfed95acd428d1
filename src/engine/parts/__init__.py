"""What a trainer is made of: optimizers, schedules, precision, EMA, skipped steps and logging."""
