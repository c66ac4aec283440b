"""Split what a check shows to be safe, and run the rest once, on the whole batch.

``checker.py`` keeps a verdict for each kind of call. ``probe.py`` reaches one by running a few rows
whole and in parts, under ``observer.py``, and ``module_state.py`` then takes those runs back.
"""
