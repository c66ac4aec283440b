"""The former home of ``size_of``."""

from pipe_adapter.planning.units import size_of as size_of
