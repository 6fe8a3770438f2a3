"""What a replica does for its clients: replies, reads, watches and endorsements."""
