"""The small processes that start, confine, watch and end every program.

They run without the rest of Harness. So these modules import only the standard library and, relatively, each other.
"""
