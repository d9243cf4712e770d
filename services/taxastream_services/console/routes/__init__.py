"""The console's HTTP handlers, which parse a request, call the library and render the result.

In parameters and JSON, `line` is the model name.
"""
