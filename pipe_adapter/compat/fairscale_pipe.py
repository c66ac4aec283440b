"""fairscale's ``Pipe``."""

from pipe_adapter.compat.gpipe import BalancedDialect


class FairscalePipe(BalancedDialect):
    """Stands in for ``fairscale.nn.Pipe``. The arguments are those of ``pipe_adapter.Pipe``."""
