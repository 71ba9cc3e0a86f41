"""Sound: recordings and their annotations in, cleaned spectrograms with labels and groups out."""
