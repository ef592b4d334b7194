"""The HTTP protocols. Each is a translation, and holds no engine logic.

A protocol's file or package has its request bodies, which become a `GenerationRequest`;
its `ResponseFormatter`; and `add_routes`, which `create_app` calls.
"""
