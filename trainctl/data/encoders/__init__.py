"""One encoder for each column: it reads the cells, is fitted on the training rows, and transforms any file's."""
