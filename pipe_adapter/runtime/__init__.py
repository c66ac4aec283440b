"""One step of any pipe, and all that it runs on. Start reading at ``step.py``."""
