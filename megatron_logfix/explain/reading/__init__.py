"""From bytes to runs of step records. All knowledge of log formats is in `names` and `messages`."""
