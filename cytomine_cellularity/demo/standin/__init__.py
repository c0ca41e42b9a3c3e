"""A stand-in Cytomine: a real HTTP server on loopback that imitates each generation, quirks included."""

from .server import StandIn
from .world import GENERATIONS, World

__all__ = ["GENERATIONS", "StandIn", "World"]
