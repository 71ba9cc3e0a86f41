"""Photographs: the preset `image`."""
