"""The small processes that start, confine, watch and end every program.

They run without the rest of Harness. So these modules import only the standard library and, relatively, each other.
All of them are loaded before each fork, so they avoid large modules such as dataclasses, json and traceback.
"""
