"""What both ends of a fit must know of how its shards bear on each other."""

from eigenstream.core.method import Settings


def follows_gradients(settings: Settings) -> bool:
    """Whether every shard's pushes move a basis that the others' are then taken at."""
    return getattr(settings, "rule", "") == "plain"


def fades_apart(settings: Settings, sites: int) -> bool:
    """Whether each shard fades by its own rows alone, so that it matters not when it is read."""
    return bool(settings.half_life) and sites == 1 and not follows_gradients(settings)
