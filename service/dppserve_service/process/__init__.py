"""How one server process uses its machine, and a cluster if it has one."""
