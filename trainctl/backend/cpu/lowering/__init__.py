"""From operations to kernel calls. Each family in `ir.operations` has its rules in the file of the same name."""
