"""Faulty replicas and clients. A production node has no way to load one."""
