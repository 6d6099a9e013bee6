"""Copies a file or a folder as a stream of tar, by the rules of `docker cp`, in constant memory.

The client and a child of the shim run the same code. That child has no site packages, and can import nothing
once it is in a container's root. So these modules import only the standard library, and only at their top.
"""
