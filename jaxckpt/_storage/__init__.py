"""Bytes on disk: file operations, checksums, the manifest and the commit protocol."""
