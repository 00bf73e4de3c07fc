"""Locks, folders and checksummed files, which several processes can share."""
