"""Tables in every form, as columns of cells. Only this package imports pyarrow."""
