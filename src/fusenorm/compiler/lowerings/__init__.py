"""The loops that Inductor is given for the allow-list's operators: `floats` for its entries, and `integers`."""
