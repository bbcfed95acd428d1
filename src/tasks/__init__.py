"""One file a task: copy one and edit it."""
