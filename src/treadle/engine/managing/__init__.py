"""Requests by id, behind `model.manager()`."""
