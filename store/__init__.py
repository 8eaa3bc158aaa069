"""Row files, text files and result files."""
