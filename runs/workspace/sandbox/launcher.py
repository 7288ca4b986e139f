from runs.workspace.sandbox.keeper.messages import Launch

__all__ = ["Launch"]
