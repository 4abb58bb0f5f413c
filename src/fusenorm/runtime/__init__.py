"""The machine, Triton and Dynamo. Nothing here knows about a particular operation.

`device` answers questions about the hardware. `launch` compiles and launches a kernel, through `direct` where it can.
`tuning` reads the tuning file, `trace` tells users which path ran, and `dynamo` hides code from Dynamo's tracer.
`generators` saves and restores random states. `private` holds PyTorch's private names, each with a fallback. `stack`
keeps a deep call from mapping memory over and over.
"""
