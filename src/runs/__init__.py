"""The run folder: its format, loggers, status and report. Nothing here imports torch."""
