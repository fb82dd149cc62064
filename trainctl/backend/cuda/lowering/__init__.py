"""From operations to kernel launches. Each family of `ir.operations` has a file of rules, of the same name."""
