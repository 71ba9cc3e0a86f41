"""What the readers of all fields share: files, tables, labels, groups, and the data set that they fill."""
