"""LibCST's scopes, in linear time.

It compares every read of a variable with every assignment to it, which ``Program`` does not need.
So it is shown only the first assignment in each scope until that is over.
"""

import libcst as cst
from libcst import metadata
from libcst.metadata.scope_provider import ScopeVisitor


class LinearScopeProvider(metadata.ScopeProvider):
    def visit_Module(self, node: cst.Module) -> None:
        visitor = _Visitor(self)
        node.visit(visitor)
        visitor.infer_accesses()
        for (scope, name), (_, *later) in visitor.targets.items():
            for target in later:
                scope.record_assignment(name, target)


class _Visitor(ScopeVisitor):
    def __init__(self, provider: metadata.ScopeProvider) -> None:
        super().__init__(provider)
        self.targets: dict[tuple[metadata.Scope, str], list[cst.Name]] = {}

    def visit_Name(self, node: cst.Name) -> bool | None:
        context = self.provider.get_metadata(metadata.ExpressionContextProvider, node, None)
        if context is metadata.ExpressionContext.STORE:
            targets = self.targets.setdefault((self.scope, node.value), [])
            targets.append(node)
            if len(targets) > 1:
                return False
        return super().visit_Name(node)
