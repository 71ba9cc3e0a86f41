"""DNA: the preset `gene`."""
