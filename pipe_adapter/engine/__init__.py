"""The one-process pipeline: schedules, workers and transfers."""
