"""Sound: the presets `birdsong` and `wingbeat`."""
