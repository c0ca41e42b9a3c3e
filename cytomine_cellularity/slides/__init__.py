"""Slides and where to look in them. Coordinates are continuous full-resolution pixels from the top left."""
