"""The helper process that owns the sandboxes' namespaces and starts bubblewrap in them. Each worker has at most one.

It is PID 1 of its own namespaces, in which the host's files are read-only. When the host's socket closes, as it does
when the host dies, the kernel kills all its descendants and frees every tmpfs. Nothing is written to disk, so a crash
needs no cleanup. Running `mount` and a shell for each sandbox instead takes twice as long.

It runs in a separate interpreter with only the standard library, so these modules must not import the host.
"""
