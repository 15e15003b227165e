"""Task files, column maps, selection and search."""
