"""One folder for each kind of data, behind the interfaces that the commands call. See docs/presets.md."""
