"""What lies between an operation and its kernel: device facts, orders, launch shapes and the self-check."""
