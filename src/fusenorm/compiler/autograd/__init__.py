"""A compiled call is one node of autograd's graph. These hooks on it give what eager's many nodes would."""
