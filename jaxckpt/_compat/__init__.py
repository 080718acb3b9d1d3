"""Everything that differs between versions of the dependencies, or between operating systems.

Each difference is found by testing for a feature, and names the version that makes it unnecessary.
"""
