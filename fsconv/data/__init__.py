"""Files in, arrays with labels and groups out."""
