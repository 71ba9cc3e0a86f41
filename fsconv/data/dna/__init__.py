"""DNA from FASTA files, tables, and BED or VCF files with a genome."""
