"""Running Dynamo so that what it traces is what eager does. Its private names are used in this folder alone.

scope       what is changed in Dynamo, for the length of each of our compiles
composites  the operators that tracing would rewrite before the allow-list sees them
refusals    Python that Dynamo does not follow
guards      what Dynamo does not guard on
gate        the code that runs in place of a frame, and can fall back to the frame's own
graphs      reading a traced graph
reads       which tensors each of its steps hands to ATen
"""
