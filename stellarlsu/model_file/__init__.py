"""The model file.

`serialization` turns a fitted pipeline into a tree of plain data, by its dataclass fields, and
`plain_data` does so for plugins. `schema` describes that tree, `migrations` updates an older one,
`storage` moves a tree to and from ASDF, and `file` joins these, with the checksum.
"""
