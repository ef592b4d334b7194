"""The server's description of itself: the document at `/openapi.json`, and its viewer at `/docs`.

Replies are built as plain data, so their shapes are written out here, protocol by protocol.
"""
