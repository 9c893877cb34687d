"""The path from a call to a kernel.

`plans` is all that a repeated call touches. Any other call goes to `route`, which checks it (`call`). Then `planning`
picks a backend (`choice`), wraps the kernel for `writes` and `autograd`, and stores the result as a plan. Traced calls
leave through `traced` and `library`, and sharded ones through `opreg.sharding`.
"""
