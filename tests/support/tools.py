from runs.toolkit.tool import Tier, Tool


def tools_of(descriptions):
    """Tools that can be searched, and not called."""
    return [
        Tool(name=name, description=text, schema={}, parse=dict, handler=None, tier=Tier.SAFE)
        for name, text in descriptions.items()
    ]
