"""Each row's label, flags or regression targets, and its weight.

`survey.read_targets` is the way in. It finds each file's `columns`, leaves `pairing` to say which
rows they belong to, and reads their `values` once, into a `spool` on disk.
"""
