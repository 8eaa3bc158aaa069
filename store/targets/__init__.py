"""Each row's label, flags or regression targets, and its weight.

`pairing` finds each file's `columns`, and the rows that they belong to: by `ids`, or by the files'
`names` once their `order` is checked. `survey` then reads their `values` into a `spool` on disk.
"""
