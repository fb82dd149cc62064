"""The operations, one file a family, each with the operations of its gradient."""
